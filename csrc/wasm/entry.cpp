// What the module exports, as bindings.cpp is for Python. machine/core.js calls it.
//
// Arguments of any length, such as a recorded program, come as a list of numbers that JavaScript writes at `numbers`.
#include <tuple>

#include "kernels/sample.h"
#include "runtime/program.h"
#include "wasm/host.h"

namespace qwenlet {

extern const Kernels kernels_wasm;

namespace {

// It is never destroyed: the browser frees the module's memory whole.
struct Machine {
  std::shared_ptr<Device> device;
  std::vector<Memory> buffers{nullptr};  // number 0 stands for none
  std::vector<double> numbers;
}* machine;

// Reads values from the list of numbers, as site/recording.py writes them.
class Reader {
 public:
  bool done() const { return position_ == machine->numbers.size(); }

  template <class T> T read() { return read(std::type_identity<T>{}); }

  // Calls an op of a program with the arguments that come next.
  template <class... Arguments> void replay(Program& program, void (Program::*op)(Arguments...)) {
    std::tuple<Arguments...> arguments{read<Arguments>()...};  // braces keep them in order
    std::apply([&](Arguments&... each) { (program.*op)(std::move(each)...); }, arguments);
  }

 private:
  template <class T> using As = std::type_identity<T>;

  template <class T> T read(As<T>) {
    const double number = machine->numbers.at(position_++);
    if constexpr (std::is_floating_point_v<T>) return static_cast<T>(number);
    return static_cast<T>(static_cast<int64_t>(number));
  }
  template <class T> std::vector<T> read(As<std::vector<T>>) {
    std::vector<T> items;
    for (size_t left = read<size_t>(); left > 0; --left) items.push_back(read<T>());
    return items;
  }
  Program::MaybeSlot read(As<Program::MaybeSlot>) {
    const auto slot = read<int64_t>();
    return slot < 0 ? std::nullopt : Program::MaybeSlot(static_cast<size_t>(slot));
  }
  Memory read(As<Memory>) { return machine->buffers.at(read<size_t>()); }
  Buffer* read(As<Buffer*>) { return read<Memory>().get(); }
  Weights read(As<Weights>) { return Weights{read<Type>(), read<int64_t>(), read<int64_t>(), read<Memory>(), 0}; }
  AttentionShape read(As<AttentionShape>) {
    return {read<int64_t>(), read<int64_t>(), read<int64_t>(), read<int64_t>(),
            read<bool>(),    read<KvType>(),  read<float>()};
  }
  DeltaShape read(As<DeltaShape>) {
    return {read<int64_t>(), read<int64_t>(), read<int64_t>(), read<int64_t>(), read<int64_t>(), read<float>()};
  }

  size_t position_ = 0;
};

// In the order of OPS in site/recording.py.
void replay_op(Reader& reader, Program& program) {
  switch (reader.read<int>()) {
    case 0: return reader.replay(program, &Program::norm);
    case 1: return reader.replay(program, &Program::linear);
    case 2: return reader.replay(program, &Program::attention);
    case 3: return reader.replay(program, &Program::gated_delta);
    case 4: return reader.replay(program, &Program::experts);
    case 5: return reader.replay(program, &Program::logits);
    case 6: return reader.replay(program, &Program::take_rows);
    case 7: return reader.replay(program, &Program::join_columns);
    default: require(false, "no such op");
  }
}

}  // namespace

QWENLET_EXPORT(start) void start(int num_threads) {
  machine = new Machine;
  machine->device = std::make_shared<Device>(kernels_wasm, num_threads);
}

QWENLET_EXPORT(run_thread) void run_thread(const std::function<void()>* body) { (*body)(); }
QWENLET_EXPORT(fail_thread) void fail_thread() { a_thread_has_failed = true; }

QWENLET_EXPORT(numbers) double* numbers(size_t count) {
  machine->numbers.resize(count);
  return machine->numbers.data();
}

// Makes the buffer with this number, and returns its zeroed bytes. Any buffer that had the number is let go of.
QWENLET_EXPORT(set_buffer) uint8_t* set_buffer(size_t number, size_t size_bytes) {
  if (number >= machine->buffers.size()) machine->buffers.resize(number + 1);
  return (machine->buffers[number] = std::make_shared<Buffer>(size_bytes))->data();
}

// Numbers: ops. The program shares the slots of `sibling`, if there is one.
QWENLET_EXPORT(new_program) Program* new_program(const Program* sibling) {
  Program* const program = new Program(sibling ? sibling->sibling() : Program(machine->device));
  for (Reader reader; !reader.done();) replay_op(reader, *program);
  return program;
}

QWENLET_EXPORT(resize_slot) void resize_slot(Program* program, size_t slot, int rows, int cols) {
  program->resize(slot, rows, cols);
}
QWENLET_EXPORT(slot_data) float* slot_data(const Program* program, size_t slot) { return program->read(slot).data; }
QWENLET_EXPORT(slot_rows) size_t slot_rows(const Program* program, size_t slot) { return program->read(slot).rows; }
QWENLET_EXPORT(slot_cols) size_t slot_cols(const Program* program, size_t slot) { return program->read(slot).cols; }
QWENLET_EXPORT(slot_stride) size_t slot_stride(const Program* program, size_t slot) {
  return program->read(slot).stride;
}

// Numbers: the lists of indices, and then the one span's pages and state.
QWENLET_EXPORT(run) void run(Program* program, int start, int num_tokens, bool prefill) {
  Reader reader;
  size_t list = 0;
  for (auto& indices : reader.read<std::vector<std::vector<int32_t>>>()) program->set_indices(list++, indices);
  program->run({{reader.read<std::vector<Buffer*>>(), reader.read<Buffer*>(), start, num_tokens, 0, 0, prefill}});
}

// Numbers: a matrix.
QWENLET_EXPORT(decode_row) void decode_row(int row, float* out) {
  const Matrix matrix = Reader().read<Weights>().matrix;
  require(row >= 0 && row < matrix.rows, "no such row");
  machine->device->kernels.decode_row(matrix, row, out);
}

QWENLET_EXPORT(sample)
int sample_row(const float* logits, int count, float temperature, int top_k, float top_p, float min_p, double uniform) {
  return static_cast<int>(sample(logits, count, nullptr, {temperature, top_k, top_p, min_p}, uniform));
}

}  // namespace qwenlet
