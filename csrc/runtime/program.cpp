#include "runtime/program.h"

#include <algorithm>
#include <cstring>

namespace qwenlet {
namespace {

const float* floats_of(const Memory& memory, int64_t count) {
  if (!memory) return nullptr;
  require(memory->size() == sizeof(float) * static_cast<size_t>(count), "a weight vector has the wrong length");
  return reinterpret_cast<const float*>(memory->data());
}

void require_head(int64_t size) {
  require(size > 0 && size <= kLargestHead && size % kWidest == 0, "unsupported head size");
}

void copy_floats(float* to, const float* from, int64_t count) {
  std::memcpy(to, from, sizeof(float) * static_cast<size_t>(count));
}

}  // namespace

void require_shape(const Rows& x, int64_t rows, int64_t cols) {
  require(x.rows == rows && x.cols == cols, "a tensor has the wrong shape");
}

Weights::Weights(Type type, int64_t rows, int64_t cols, Memory owner, size_t offset)
    : matrix(describe_matrix(type, rows, cols)), memory(std::move(owner)) {
  const auto size_bytes = static_cast<size_t>(matrix.num_panels * matrix.panel_bytes);
  require(offset % 64 == 0 && offset <= memory->size() && size_bytes <= memory->size() - offset,
          "the matrix lies outside its buffer");
  matrix.data = memory->data() + offset;
}

Rows Program::resize(Slot slot, int64_t rows, int64_t cols) {
  if (slot >= slots_->size()) slots_->resize(slot + 1);
  Tensor& tensor = (*slots_)[slot];
  // One spare cache line keeps rows of 4 KiB from all landing in the same cache set.
  const int64_t stride = (cols + kPanelRows - 1) / kPanelRows * kPanelRows + kWidest;
  const size_t size_bytes = sizeof(float) * static_cast<size_t>(rows * stride);
  if (!tensor.memory || tensor.memory->size() < size_bytes) tensor.memory = std::make_shared<Buffer>(size_bytes);
  return tensor.rows = {reinterpret_cast<float*>(tensor.memory->data()), rows, cols, stride};
}

Rows Program::read(Slot slot) const {
  require(slot < slots_->size() && (*slots_)[slot].memory, "a slot is read before it is written");
  return (*slots_)[slot].rows;
}

void Program::set_indices(Slot list, std::vector<int32_t> indices) {
  if (list >= indices_.size()) indices_.resize(list + 1);
  indices_[list] = std::move(indices);
}

void Program::norm(Slot x, Memory weight, Memory bias, float epsilon, Slot out) {
  ops_.push_back([=, this] {
    const Rows in = read(x);
    require(in.cols % kWidest == 0, "unsupported width");
    device_->kernels.norm(in, floats_of(weight, in.cols), floats_of(bias, in.cols), epsilon,
                          resize(out, in.rows, in.cols), device_->workers);
  });
}

void Program::linear(Slot x, std::vector<Weights> weights, std::vector<Slot> residuals, Memory bias,
                     Activation activation, std::vector<Slot> outputs) {
  const bool swiglu = weights.size() == 2 && outputs.size() == 1;
  require(!weights.empty() && weights.size() <= kMaxProducts, "too many or too few matrices");
  require(swiglu ? weights[0].matrix.rows == weights[1].matrix.rows : outputs.size() == weights.size(),
          "outputs do not match matrices");
  require(weights.size() == 1 || !bias, "a bias takes one matrix");
  require(residuals.empty() || (outputs.size() == 1 && residuals.size() == weights.size()),
          "residuals do not match matrices");
  ops_.push_back([=, this] {
    Linear op{read(x),
              static_cast<int>(weights.size()),
              {},
              {},
              nullptr,
              swiglu,
              floats_of(bias, weights[0].matrix.num_panels * kPanelRows),
              activation};
    for (size_t i = 0; i < weights.size(); ++i) {
      op.weights[i] = weights[i].matrix;
      require(op.weights[i].cols == op.x.cols, "a matrix does not match its input");
      if (i < outputs.size()) op.out[i] = resize(outputs[i], op.x.rows, op.weights[i].rows);
    }
    Rows added[2] = {};
    for (size_t i = 0; i < residuals.size(); ++i)
      require_shape(added[i] = read(residuals[i]), op.x.rows, op.out[0].cols);
    if (!residuals.empty()) op.residual = added;
    if (num_prefill_rows_ && op.x.rows == spans_.back().first_row + spans_.back().num_tokens)
      op.num_prefill_rows = num_prefill_rows_;
    device_->kernels.linear(op, device_->workers);
  });
}

Spans Program::spans_over(int64_t num_rows) const {
  require(!spans_.empty() && spans_.back().first_row + spans_.back().num_tokens == num_rows,
          "the spans do not cover the rows");
  return {spans_.data(), static_cast<int64_t>(spans_.size())};
}

void Program::attention(AttentionShape shape, int64_t page_offset, Memory q_norm, Memory k_norm, MaybeSlot q,
                        MaybeSlot k, MaybeSlot v, Slot rotation, Slot out, Memory distance_bias) {
  require_head(shape.head_size);
  require(shape.num_kv_heads > 0 && shape.num_heads > 0 && shape.num_heads % shape.num_kv_heads == 0,
          "unsupported head counts");
  require(shape.rotary_size >= 0 && shape.rotary_size % 2 == 0 && shape.rotary_size <= shape.head_size,
          "unsupported rotary size");
  require(page_offset >= 0 && page_offset % 64 == 0, "misplaced layer");
  require(!distance_bias || (!k && shape.kv_type != KvType::Q8), "this attention takes no distance bias");
  ops_.push_back([=, this] {
    const int64_t rows = read(rotation).rows, size = shape.head_size;
    Attention op{shape, page_offset, floats_of(q_norm, size), floats_of(k_norm, size), {}, {},
                 {},    {},          read(rotation),          spans_over(rows)};
    if (k && v) {
      require_shape(op.k = read(*k), rows, shape.num_kv_heads * size);
      require_shape(op.v = read(*v), rows, shape.num_kv_heads * size);
    }
    require(k && v ? room_to_append_ : all_have_history_, "a page is missing");
    require_shape(op.rotation, rows, shape.rotary_size);
    require(static_cast<size_t>(page_offset + kv_layer_bytes(shape)) <= smallest_page_,
            "a page is missing or too small");
    if (q) {
      require_shape(op.q = read(*q), rows, shape.num_heads * size * (shape.gated ? 2 : 1));
      op.out = resize(out, rows, shape.num_heads * size);
    }
    if (distance_bias) {
      op.bias_reach = static_cast<int64_t>(distance_bias->size() / sizeof(float)) / (2 * shape.num_heads);
      op.distance_bias = floats_of(distance_bias, 2 * shape.num_heads * op.bias_reach);
      for (const Span& span : spans_)
        require(std::max(span.start, span.num_tokens) + kBlockTokens <= op.bias_reach, "the bias is too short");
    }
    device_->kernels.attention(op, device_->workers);
  });
}

void Program::gated_delta(DeltaShape shape, int64_t state_offset, std::vector<Memory> vectors, std::vector<Slot> inputs,
                          Slot out) {
  require_head(shape.key_size);
  require_head(shape.value_size);
  require(shape.num_key_heads > 0 && shape.num_value_heads > 0 && shape.num_value_heads % shape.num_key_heads == 0,
          "unsupported head counts");
  require(shape.conv_width > 0 && shape.conv_width <= kWidestConv, "unsupported convolution");
  require(state_offset >= 0 && state_offset % 64 == 0, "misplaced layer");
  require(vectors.size() == 4 && inputs.size() == 4, "four vectors and four inputs are needed");
  ops_.push_back([=, this] {
    const int64_t rows = read(inputs[0]).rows, heads = shape.num_value_heads, width = heads * shape.value_size;
    const GatedDelta op{shape,
                        state_offset,
                        floats_of(vectors[0], shape.conv_width * delta_channels(shape)),
                        floats_of(vectors[1], heads),
                        floats_of(vectors[2], heads),
                        floats_of(vectors[3], shape.value_size),
                        read(inputs[0]),
                        read(inputs[1]),
                        read(inputs[2]),
                        read(inputs[3]),
                        resize(out, rows, width),
                        spans_over(rows)};
    require_shape(op.qkv, rows, delta_channels(shape));
    require_shape(op.z, rows, width);
    require_shape(op.alpha, rows, heads);
    require_shape(op.beta, rows, heads);
    require(static_cast<size_t>(state_offset + delta_layer_bytes(shape)) <= smallest_state_,
            "a state is missing or too small");
    device_->kernels.gated_delta(op, device_->workers);
  });
}

void Program::take_rows(std::vector<Slot> sources, Slot indices, Slot out) {
  ops_.push_back([=, this] {
    const auto& wanted = indices_.at(indices);
    const Rows to = resize(out, static_cast<int64_t>(wanted.size()), read(sources.at(0)).cols);
    for (int64_t i = 0; i < to.rows; ++i) {
      int64_t index = wanted[static_cast<size_t>(i)];
      size_t source = 0;
      while (source < sources.size() && index >= read(sources[source]).rows) index -= read(sources[source++]).rows;
      require(index >= 0 && source < sources.size(), "no such row");
      const Rows from = read(sources[source]);
      require(from.cols == to.cols, "the sources differ in width");
      copy_floats(to.data + i * to.stride, from.data + index * from.stride, to.cols);
    }
  });
}

void Program::join_columns(Slot left, Slot right, Slot out) {
  ops_.push_back([=, this] {
    const Rows a = read(left), b = read(right), to = resize(out, a.rows, a.cols + b.cols);
    require(a.rows == b.rows, "the tensors differ in height");
    for (int64_t i = 0; i < to.rows; ++i) {
      copy_floats(to.data + i * to.stride, a.data + i * a.stride, a.cols);
      copy_floats(to.data + i * to.stride + a.cols, b.data + i * b.stride, b.cols);
    }
  });
}

void Program::run(const std::vector<SpanRequest>& requests) {
  const std::lock_guard lock(device_->busy);
  std::vector<std::vector<uint8_t*>> tables(requests.size());
  spans_.clear();
  smallest_page_ = smallest_state_ = SIZE_MAX;
  room_to_append_ = all_have_history_ = true;
  num_prefill_rows_ = 0;
  int64_t first_row = 0;
  for (const SpanRequest& request : requests) {
    require(request.start >= 0 && request.num_tokens > 0 && (request.start | request.num_tokens) >> 31 == 0,
            "bad span");
    require(request.num_drafts >= 0 && request.num_drafts <= std::min<int64_t>(kMaxDrafts, request.num_tokens),
            "bad number of drafts");
    require(request.num_pending >= 0 && request.num_pending <= kMaxDrafts, "bad number of pending drafts");
    require(request.prefill || !num_prefill_rows_, "spans of prefill must come last");
    if (request.prefill) num_prefill_rows_ += request.num_tokens;
    auto& table = tables[spans_.size()];
    for (const Buffer* page : request.pages) {
      require(page, "a page is missing");
      table.push_back(page->data());
      smallest_page_ = std::min(smallest_page_, page->size());
    }
    const int64_t capacity = static_cast<int64_t>(table.size()) * kPageTokens;
    room_to_append_ &= request.start + request.num_tokens <= capacity;
    all_have_history_ &= request.start > 0 && request.start <= capacity;
    smallest_state_ = std::min(smallest_state_, request.state ? request.state->size() : 0);
    spans_.push_back({first_row, request.num_tokens, request.start, request.num_drafts, request.num_pending,
                      table.data(), request.state ? request.state->data() : nullptr, request.prefill});
    first_row += request.num_tokens;
  }
  for (const auto& op : ops_) op();
}

}  // namespace qwenlet
