// The private module qwenlet.backends.native._core. _core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels/sample.h"
#include "runtime/program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace qwenlet;

namespace {

template <class T, int kDims = 1> using Array = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using FloatRows = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

template <class AnyArray> int64_t length(const AnyArray& array) { return static_cast<int64_t>(array.shape(0)); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (int i = 0; supported_kernels(i); ++i) names.push_back(supported_kernels(i)->name);
  return names;
}

const Kernels& kernels_named(const std::string& name) {
  for (int i = 0; supported_kernels(i); ++i)
    if (name == supported_kernels(i)->name) return *supported_kernels(i);
  throw std::invalid_argument("this processor lacks the instruction set " + name);
}

void pack(const Weights& weights, int64_t first_row, Array<const uint8_t, 2> rows) {
  const Matrix& matrix = weights.matrix;
  require(static_cast<int64_t>(rows.shape(1)) * kPanelRows == matrix.panel_bytes, "the rows have the wrong size");
  require(first_row >= 0 && first_row % kPanelRows == 0 && length(rows) <= matrix.rows - first_row,
          "the rows lie outside the matrix");
  pack_rows(matrix, first_row, length(rows), rows.data());
}

void decode(const Device& device, const Weights& weights, const std::vector<int64_t>& rows, Array<float, 2> out) {
  require(out.shape(0) == rows.size() && static_cast<int64_t>(out.shape(1)) == weights.matrix.cols,
          "the output has the wrong shape");
  for (size_t i = 0; i < rows.size(); ++i) {
    require(rows[i] >= 0 && rows[i] < weights.matrix.rows, "no such row");
    device.kernels.decode_row(weights.matrix, rows[i], &out(i, 0));
  }
}

void encode(const Device& device, int type, Array<const float> values, std::optional<Array<const float>> importance,
            Array<uint8_t> out) {
  const BlockLayout block = layout_of(static_cast<Type>(type));
  require(block.values && length(values) % block.values == 0, "the values do not fill whole blocks");
  const int64_t num_blocks = length(values) / block.values;
  require(length(out) == num_blocks * block.bytes, "the output has the wrong size");
  const int64_t row_blocks = importance ? length(*importance) / block.values : 1;
  require(row_blocks > 0, "the importance does not fill a block");
  require(device.kernels.encode(static_cast<Type>(type), values.data(), num_blocks,
                                importance ? importance->data() : nullptr, row_blocks, out.data()),
          "this type has no encoder");
}

void copy_rows(const Weights& to, const std::vector<int64_t>& places, const Weights& from,
               const std::vector<int64_t>& rows) {
  require(to.matrix.type == from.matrix.type && to.matrix.cols == from.matrix.cols && places.size() == rows.size(),
          "the matrices do not match");
  for (size_t i = 0; i < rows.size(); ++i) {
    require(places[i] >= 0 && places[i] < to.matrix.rows && rows[i] >= 0 && rows[i] < from.matrix.rows, "no such row");
    copy_row(to.matrix, places[i], from.matrix, rows[i]);
  }
}

// On all threads, since the first write to fresh memory costs more than the copy.
void copy_buffer(Device& device, Buffer& to, const Buffer& from) {
  constexpr size_t kPieceBytes = size_t{2} << 20;
  require(to.size() == from.size(), "the buffers differ in size");
  const std::lock_guard lock(device.busy);
  const auto num_pieces = static_cast<int64_t>((to.size() + kPieceBytes - 1) / kPieceBytes);
  device.workers.run(num_pieces, 0, [&](int64_t first, int64_t last, uint8_t*) {
    const size_t start = static_cast<size_t>(first) * kPieceBytes;
    const size_t end = std::min(static_cast<size_t>(last) * kPieceBytes, to.size());
    std::memmove(to.data() + start, from.data() + start, end - start);
  });
}

int64_t sample_row(Array<const float> logits, std::optional<Array<const uint32_t>> allowed, float temperature,
                   int64_t top_k, float top_p, float min_p, double uniform) {
  require(!allowed || length(*allowed) * 32 >= length(logits), "the mask is too short");
  return sample(logits.data(), length(logits), allowed ? allowed->data() : nullptr, {temperature, top_k, top_p, min_p},
                uniform);
}

// Buffers are held by their Python objects for the whole call, so the requests borrow them.
using SpanTuple = std::tuple<std::vector<Buffer*>, Buffer*, int64_t, int64_t, int64_t, int64_t, bool>;

std::vector<FloatRows> run(Program& program, const std::vector<Array<const float, 2>>& inputs,
                           const std::vector<std::vector<int32_t>>& indices, const std::vector<SpanTuple>& spans,
                           const std::vector<size_t>& outputs) {
  std::vector<SpanRequest> requests;
  for (const auto& [pages, state, start, num_tokens, num_drafts, num_pending, prefill] : spans)
    requests.push_back({pages, state, start, num_tokens, num_drafts, num_pending, prefill});
  for (size_t i = 0; i < indices.size(); ++i) program.set_indices(i, indices[i]);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Rows to = program.resize(i, length(inputs[i]), static_cast<int64_t>(inputs[i].shape(1)));
    for (int64_t r = 0; r < to.rows; ++r)
      std::memcpy(to.data + r * to.stride, inputs[i].data() + r * to.cols, sizeof(float) * inputs[i].shape(1));
  }
  {
    const nb::gil_scoped_release released;
    program.run(requests);
  }
  std::vector<FloatRows> views;
  for (size_t slot : outputs) {
    const Rows rows = program.read(slot);
    const nb::capsule owner(new Memory(program.memory_of(slot)),
                            [](void* p) noexcept { delete static_cast<Memory*>(p); });
    views.push_back(FloatRows(rows.data, {static_cast<size_t>(rows.rows), static_cast<size_t>(rows.cols)}, owner,
                              {rows.stride, 1}));
  }
  return views;
}

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // a model that is still open at exit is no leak
  m.attr("PANEL_ROWS") = kPanelRows;
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_DRAFTS") = kMaxDrafts;
  m.attr("Q8_0_PAIRED") = static_cast<int>(Type::Q8_0_PAIRED);
  m.attr("Q8_0_SPLIT") = static_cast<int>(Type::Q8_0_SPLIT);
  m.def("instruction_sets", instruction_sets);
  m.def("sample", sample_row, "logits"_a, "allowed"_a.none(), "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a,
        "uniform"_a);

  nb::class_<Buffer>(m, "Buffer", nb::is_weak_referenceable())
      .def(nb::init<size_t>())
      .def(
          "bytes", [](Buffer& b) { return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(b.data(), {b.size()}); },
          nb::rv_policy::reference_internal);

  nb::class_<Weights>(m, "Weights")
      .def("__init__",
           [](Weights* self, int type, int64_t rows, int64_t cols, Memory memory, size_t offset) {
             new (self) Weights(static_cast<Type>(type), rows, cols, std::move(memory), offset);
           })
      .def_prop_ro("cols", [](const Weights& w) { return w.matrix.cols; })
      .def("copy_rows", copy_rows, ReleaseGil())
      .def("pack", pack, ReleaseGil());

  nb::class_<Device>(m, "Device")
      .def("__init__", [](Device* self, const std::string& name,
                          int num_threads) { new (self) Device(kernels_named(name), num_threads); })
      .def("decode", decode, "weights"_a, "rows"_a, "out"_a.noconvert())
      .def("copy", copy_buffer, ReleaseGil())
      .def("encode", encode, "type"_a, "values"_a, "importance"_a.none(), "out"_a.noconvert(), ReleaseGil())
      .def(
          "read_memory",
          [](Device& d, const Buffer& buffer) {
            const std::lock_guard lock(d.busy);
            d.kernels.read_memory(buffer.data(), static_cast<int64_t>(buffer.size()), d.workers);
          },
          ReleaseGil())
      .def(
          "multiply_flat_out",
          [](Device& d, int64_t num_tasks) {
            const std::lock_guard lock(d.busy);
            return d.kernels.multiply_flat_out(num_tasks, d.workers);
          },
          ReleaseGil());

  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::None)
      .value("gelu_tanh", Activation::GeluTanh)
      .value("gelu", Activation::Gelu);
  nb::enum_<KvType>(m, "KvType").value("f32", KvType::F32).value("f16", KvType::F16).value("q8", KvType::Q8);

  nb::class_<AttentionShape>(m, "AttentionShape")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, bool, KvType, float>())
      .def_prop_ro("layer_bytes", [](const AttentionShape& s) { return kv_layer_bytes(s); });

  nb::class_<DeltaShape>(m, "DeltaShape")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, float>())
      .def_prop_ro("layer_bytes", [](const DeltaShape& s) { return delta_layer_bytes(s); });

  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Device>>())
      .def("sibling", &Program::sibling)
      .def("norm", &Program::norm, "x"_a, "weight"_a, "bias"_a.none(), "epsilon"_a, "out"_a)
      .def("linear", &Program::linear, "x"_a, "weights"_a, "residuals"_a, "bias"_a.none(), "activation"_a, "outputs"_a)
      .def("attention", &Program::attention, "shape"_a, "page_offset"_a, "q_norm"_a.none(), "k_norm"_a.none(),
           "q"_a.none(), "k"_a.none(), "v"_a.none(), "rotation"_a, "out"_a, "distance_bias"_a.none() = nb::none())
      .def("gated_delta", &Program::gated_delta)
      .def("experts", &Program::experts)
      .def("logits", &Program::logits)
      .def("take_rows", &Program::take_rows)
      .def("join_columns", &Program::join_columns)
      .def("run", run);
}
