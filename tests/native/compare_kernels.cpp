// Runs every kernel on every instruction set at hand and compares it with the portable twin, which the Python
// tests compare with numpy. It needs no Python, so it also runs under qemu and the sanitizers.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <string>

#include "kernels/sample.h"
#include "runtime/program.h"

using namespace qwenlet;

namespace qwenlet {
extern const Kernels kernels_portable, kernels_emulated;
}

namespace {

// What a result may differ by, as a share of its largest value: by the order of sums, or by what is rounded on the way.
constexpr float kFloats = 1e-4f, kShorts = 5e-3f, kBytes = 2e-2f;

struct Result {
  std::string name;
  std::vector<float> values;
  float tolerance = kFloats;
};
using Results = std::vector<Result>;

bool quick = false;  // only the smallest shapes, for slow emulators

struct Trial {
  std::shared_ptr<Device> device;
  std::mt19937 random{7};
  Results results;

  float uniform() { return static_cast<float>(random() % 2001) / 1000 - 1; }

  Memory vector(int64_t count, float centre = 0) {
    auto memory = std::make_shared<Buffer>(4 * count);
    for (int64_t i = 0; i < count; ++i) reinterpret_cast<float*>(memory->data())[i] = centre + uniform() / 2;
    return memory;
  }

  // `constant` fills the tensor with one value, which quantizes to 127 or -127 throughout.
  void fill(Program& program, size_t slot, int64_t rows, int64_t cols, float constant = 0) {
    const Rows x = program.resize(slot, rows, cols);
    for (int64_t i = 0; i < rows * cols; ++i)
      x.data[i / cols * x.stride + i % cols] = constant != 0 ? constant : uniform();
  }

  void keep(const std::string& name, const Rows& x, float tolerance = kFloats) {
    results.push_back({name, {}, tolerance});
    for (int64_t i = 0; i < x.rows * x.cols; ++i)
      results.back().values.push_back(x.data[i / x.cols * x.stride + i % x.cols]);
  }

  // Random blocks, or blocks of one byte, with finite 16-bit floats.
  Weights matrix(Type type, int64_t rows, int64_t cols, int byte = -1) {
    const BlockLayout block = layout_of(type);
    const Matrix shape = describe_matrix(type, rows, cols);
    std::vector<uint8_t> bytes(rows * shape.panel_bytes / kPanelRows);
    for (uint8_t& b : bytes) b = static_cast<uint8_t>(byte < 0 ? random() : byte);
    for (size_t at = 0; at < bytes.size(); at += block.bytes) {
      const auto tame = [&](size_t top) { bytes[at + top] = static_cast<uint8_t>((bytes[at + top] & 0x80) | 0x3c); };
      if (type == Type::F32) tame(3);
      for (int half = 0; half < block.num_halves; ++half)
        tame(type == Type::Q8_0_SPLIT ? 34 * half + 1 : block.first_half + 2 * half + 1);
    }
    const Weights weights(type, rows, cols, std::make_shared<Buffer>(shape.num_panels * shape.panel_bytes), 0);
    pack_rows(weights.matrix, 0, rows, bytes.data());
    return weights;
  }

  void products(Type type, int64_t cols, float tolerance = kFloats) {
    const std::string name = "type " + std::to_string(static_cast<int>(type));
    for (int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 14, 270}) {
      Program program(device);
      if (quick && tokens != 1 && tokens != 9) continue;
      const int64_t rows = tokens == 1 || tokens == 9 ? 150 : 33;
      fill(program, 0, tokens, cols);
      fill(program, 1, tokens, rows);
      program.linear(0, {matrix(type, rows, cols)}, {1}, vector((rows + 31) / 32 * 32), Activation::GeluTanh, {2});
      program.linear(0, {matrix(type, 5, cols), matrix(Type::Q8_0, 32, cols)}, {}, {}, {}, {3, 4});
      program.linear(0, {matrix(type, rows, cols), matrix(type, rows, cols)}, {}, {}, {}, {5});
      program.linear(0, {matrix(type, 70, cols)}, {}, {}, Activation::Gelu, {6});
      program.linear(0, {matrix(type, rows, cols), matrix(type, rows, cols)}, {1, 1}, {}, {}, {7});
      if (tokens < 4 || tokens == 14) {
        fill(program, 9, tokens, 3);
        fill(program, 10, tokens, 1);
        const std::vector stacks{matrix(type, 96, cols), matrix(Type::Q8_0, 96, cols), matrix(Type::F16, 3 * cols, 32)};
        program.experts(2, stacks, {0, 9, 0, 10, 0}, {11, 12}, 8);
      } else {
        fill(program, 8, 1, 1);
      }
      program.run({});
      for (size_t slot = 2; slot <= 8; ++slot)
        keep(name + ", " + std::to_string(tokens) + " tokens", program.read(slot), tolerance);
    }
    for (int byte : {0x00, 0x7f, 0x80, 0xff}) {
      for (int64_t tokens : {1, 12}) {
        Program program(device);
        fill(program, 0, tokens, cols, byte % 2 ? 1.0f : -1.0f);
        program.linear(0, {matrix(type, 32, cols, byte)}, {}, {}, {}, {1});
        program.run({});
        keep(name + ", extreme values", program.read(1));
      }
    }
    std::vector<float> row(cols);
    const Weights copy = matrix(type, 33, cols);
    copy_row(copy.matrix, 32, matrix(type, 40, cols).matrix, 37);
    device->kernels.decode_row(copy.matrix, 32, row.data());
    results.push_back({name + ", a row", row});
  }

  // A decoded token, and then some of a prompt.
  void prefill(Type type) {
    for (int64_t tokens : {1, 14, 15, 270}) {
      if (quick && tokens != 15) continue;
      Program program(device);
      fill(program, 0, 1 + tokens, 512);
      fill(program, 1, 1 + tokens, 70);
      program.linear(0, {matrix(type, 70, 512)}, {1}, {}, {}, {2});
      program.run({{{}, nullptr, 0, 1, 0, 0}, {{}, nullptr, 0, tokens, 0, 0, true}});
      keep("type " + std::to_string(static_cast<int>(type)) + " in prefill", program.read(2), kBytes);
    }
  }

  // Which logits are only estimated may differ, so the best are compared.
  void head(Type type) {
    Program program(device);
    fill(program, 0, 2, 256);
    program.set_indices(0, {3, 0, 0, 3, 1, 0, 17});
    program.logits(0, matrix(type, 1500, 256), 0, 1, 2);
    program.run({});
    const Rows logits = program.read(2);
    for (int64_t i = 0; i < logits.rows; ++i)
      std::sort(logits.data + i * logits.stride, logits.data + i * logits.stride + logits.cols, std::greater{});
    keep("head", {logits.data, logits.rows, 3, logits.stride});
  }

  // All queries see all keys.
  void encoder_attention(KvType kv_type) {
    const AttentionShape shape{2, 2, 32, 16, false, kv_type, 1e-6f};
    Buffer page(kv_layer_bytes(shape));
    Program write(device), read = write.sibling();
    write.attention(shape, 0, nullptr, nullptr, {}, 1, 2, 3, 4);
    read.attention(shape, 0, nullptr, nullptr, 0, {}, {}, 3, 4);
    for (size_t slot = 0; slot < 4; ++slot) fill(write, slot, 70, slot == 3 ? 16 : 64);
    write.run({{{&page}, nullptr, 0, 70, 0, 0, true}});
    read.run({{{&page}, nullptr, 70, 70, 0, 0, true}});
    keep("an encoder's attention", read.read(4), kShorts);
  }

  // The encoders may break ties differently, so what is compared is the size of their error.
  void encoding(Type type) {
    std::vector<float> values(4096), decoded(4096);
    for (size_t i = 256; i < values.size(); ++i) values[i] = uniform();
    const BlockLayout block = layout_of(type);
    std::vector<uint8_t> bytes(values.size() / block.values * block.bytes);
    device->kernels.encode(type, values.data(), values.size() / block.values, nullptr, 1, bytes.data());
    const Weights weights = matrix(type, 1, 4096);
    pack_rows(weights.matrix, 0, 1, bytes.data());
    device->kernels.decode_row(weights.matrix, 0, decoded.data());
    float error = 0;
    for (size_t i = 0; i < values.size(); ++i) error += std::fabs(values[i] - decoded[i]) / 4096;
    results.push_back({"encoding", {1.0f, error / 10}});
  }

  // Feeds two sequences in uneven spans, some with drafts of which a few are accepted.
  template <class Inputs>
  void sequences(const std::string& name, Program& program, size_t page_bytes, size_t state_bytes, float tolerance,
                 const Inputs& inputs) {
    Buffer pages[2][2] = {{Buffer(page_bytes), Buffer(page_bytes)}, {Buffer(page_bytes), Buffer(page_bytes)}};
    Buffer states[2] = {Buffer(state_bytes), Buffer(state_bytes)};
    int64_t lengths[2] = {}, pending[2] = {};
    for (int64_t count : {1, 250, 8, 15, 1, 30, 4}) {
      if (quick && count > 100) continue;
      std::vector<SpanRequest> spans;
      for (int s = 0; s < 2; ++s) {
        const int64_t tokens = s ? count % 9 + 1 : count, drafts = std::min<int64_t>(tokens - 1, kMaxDrafts);
        spans.push_back(
            {{&pages[s][0], &pages[s][1]}, &states[s], lengths[s], tokens, drafts, pending[s], s == 1 || count > 8});
        pending[s] = static_cast<int64_t>(random() % (drafts + 1));
        lengths[s] += tokens - drafts + pending[s];
      }
      inputs(spans[0].num_tokens + spans[1].num_tokens);
      program.run(spans);
      keep(name, program.read(4), tolerance);
    }
  }

  void attention(KvType kv_type, int64_t size) {
    const AttentionShape shape{4, 2, size, 16, size > 16, kv_type, 1e-6f};
    Program program(device);
    program.attention(shape, 0, vector(size, 1), size > 16 ? vector(size, 1) : nullptr, 0, 1, 2, 3, 4);
    sequences("attention", program, kv_layer_bytes(shape), 0, kv_type == KvType::F32 ? kFloats : kShorts,
              [&](int64_t rows) {
                fill(program, 0, rows, 4 * size * (1 + shape.gated));
                fill(program, 1, rows, 2 * size);
                fill(program, 2, rows, 2 * size);
                fill(program, 3, rows, 16);
              });
  }

  void delta(int64_t size) {
    const DeltaShape shape{2, 4, 32, size, 4, 1e-6f};
    Program program(device);
    program.gated_delta(shape, 0, {vector(4 * delta_channels(shape)), vector(4, -1), vector(4, -1), vector(size, 1)},
                        {0, 1, 2, 3}, 5);
    program.norm(5, vector(4 * size, 1), size > 16 ? vector(4 * size) : nullptr, 1e-6f, 4);
    sequences("delta", program, 0, delta_layer_bytes(shape), kFloats, [&](int64_t rows) {
      fill(program, 0, rows, delta_channels(shape));
      fill(program, 1, rows, 4 * size);
      fill(program, 2, rows, 4);
      fill(program, 3, rows, 4);
    });
  }
};

Results run_all(const Kernels& kernels, int threads) {
  Trial trial{std::make_shared<Device>(kernels, threads), std::mt19937(7), {}};
  for (Type type :
       {Type::F32, Type::F16, Type::BF16, Type::Q4_0, Type::Q4_1, Type::Q5_0, Type::Q5_1, Type::Q8_0, Type::Q8_0_SPLIT,
        Type::Q2_K, Type::Q3_K, Type::Q4_K, Type::Q5_K, Type::Q6_K, Type::IQ4_NL, Type::IQ4_XS}) {
    trial.products(type, layout_of(type).values == 256 ? 512 : 288);
    trial.prefill(type);
  }
  trial.prefill(Type::Q8_0_PAIRED);
  trial.products(Type::Q12, 384, kShorts);
  trial.encoding(Type::Q12);
  for (Type type : {Type::Q6_K, Type::Q8_0_SPLIT}) trial.head(type);
  for (KvType kv_type : {KvType::F16, KvType::Q8}) trial.encoder_attention(kv_type);
  for (Type type : {Type::Q4_0, Type::Q5_0, Type::Q8_0, Type::Q4_K, Type::Q5_K, Type::Q6_K}) trial.encoding(type);
  for (int64_t size : {16, 32, 128}) {
    for (KvType kv_type : {KvType::F32, KvType::F16, KvType::Q8}) trial.attention(kv_type, size);
    trial.delta(size);
  }
  return trial.results;
}

bool agrees(const Kernels& kernels, const Results& expected) {
  const Results actual = run_all(kernels, 3);
  bool all = true;
  for (size_t i = 0; i < expected.size(); ++i) {
    float largest = 1e-20f, worst = 0;
    for (size_t j = 0; j < expected[i].values.size(); ++j) {
      const float miss = std::fabs(actual[i].values[j] - expected[i].values[j]);
      largest = std::fmax(largest, std::fabs(expected[i].values[j]));
      worst = std::isfinite(miss) ? std::fmax(worst, miss) : INFINITY;
    }
    if (worst <= largest * expected[i].tolerance) continue;
    std::printf("%s: %s is off by %g of %g\n", kernels.name, expected[i].name.c_str(), worst, largest);
    all = false;
  }
  if (all) std::printf("%s agrees\n", kernels.name);
  return all;
}

bool samples_odd_rows() {
  const float logits[5] = {NAN, 1, -INFINITY, 3, 2};
  const uint32_t all_but_best = 0b10111, none = 0;
  return sample(logits, 5, nullptr, {0, 0, 1, 0}, 0.5) == 3 &&
         sample(logits, 5, &all_but_best, {1, 2, 0.1f, 0}, 0.99) == 4 &&
         sample(logits, 5, &none, {1, 0, 1, 0}, 0) == -1;
}

}  // namespace

int main(int argc, char** argv) {
  const auto has_flag = [&](const std::string& flag) { return std::count(argv + 1, argv + argc, flag) > 0; };
  quick = has_flag("--quick");
  const Results expected = run_all(kernels_portable, 1);
  bool all = samples_odd_rows();
#ifdef WITH_EMULATED
  all &= agrees(kernels_emulated, expected);
#else
  for (int i = 0; supported_kernels(i); ++i) {
    all &= agrees(*supported_kernels(i), expected);
    if (has_flag("--fastest")) break;
  }
#endif
  return all ? 0 : 1;
}
