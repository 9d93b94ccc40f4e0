// A list of ops, recorded once and then run on any batch in a single call.
//
// Ops read and write numbered slots, each holding [rows, cols] floats. Row counts follow from a run's inputs.
// Every shape and offset is checked here, before a kernel sees it; a misfit throws std::invalid_argument.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/buffer.h"
#include "runtime/require.h"
#include "runtime/threads.h"

namespace qwenlet {

using Memory = std::shared_ptr<Buffer>;

void require_shape(const Rows& x, int64_t rows, int64_t cols);

struct Device {
  Device(const Kernels& table, int num_threads) : kernels(table), workers(num_threads) {}
  const Kernels& kernels;
  Workers workers;
  Mutex busy;  // held during a run
};

// A matrix and a share in the memory that it lives in.
struct Weights {
  Weights(Type type, int64_t rows, int64_t cols, Memory owner, size_t offset);
  Matrix matrix;
  Memory memory;
};

// Names a sequence's memory for one span. See Span for the counts.
struct SpanRequest {
  std::vector<Buffer*> pages;
  Buffer* state;
  int64_t start, num_tokens, num_drafts, num_pending;
  bool prefill = false;
};

class Program {
 public:
  explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  // An empty program that uses the same memory for its slots.
  Program sibling() const {
    Program other(device_);
    other.slots_ = slots_;
    return other;
  }

  using Slot = size_t;
  using MaybeSlot = std::optional<Slot>;

  void norm(Slot x, Memory weight, Memory bias, float epsilon, Slot out);
  // With one output for two matrices this is SwiGLU. There is no residual, or one for each matrix.
  void linear(Slot x, std::vector<Weights> weights, std::vector<Slot> residuals, Memory bias, Activation activation,
              std::vector<Slot> outputs);
  void attention(AttentionShape shape, int64_t page_offset, Memory q_norm, Memory k_norm, MaybeSlot q, MaybeSlot k,
                 MaybeSlot v, Slot rotation, Slot out, Memory distance_bias = nullptr);
  // vectors: conv, decay rate, time bias, norm. inputs: qkv, z, alpha, beta.
  void gated_delta(DeltaShape shape, int64_t state_offset, std::vector<Memory> vectors, std::vector<Slot> inputs,
                   Slot out);
  // stacks: gate, up, down. inputs: x, the router's scores, the shared expert's output, its gate, the residual.
  void experts(int64_t num_used, std::vector<Weights> stacks, std::vector<Slot> inputs, std::vector<Slot> spare,
               Slot out);
  // `shortlists` is a list of indices, as head.cpp reads it. If it is empty, every logit is exact.
  void logits(Slot x, Weights head, Slot shortlists, Slot spare, Slot out);
  // The sources count as one tall tensor.
  void take_rows(std::vector<Slot> sources, Slot indices, Slot out);
  void join_columns(Slot left, Slot right, Slot out);

  Rows resize(Slot slot, int64_t rows, int64_t cols);
  void set_indices(Slot list, std::vector<int32_t> indices);
  void run(const std::vector<SpanRequest>& requests);
  Rows read(Slot slot) const;
  Memory memory_of(Slot slot) const { return slots_->at(slot).memory; }

 private:
  struct Tensor {
    Memory memory;
    Rows rows{};
  };

  Spans spans_over(int64_t num_rows) const;

  std::shared_ptr<Device> device_;
  std::vector<std::function<void()>> ops_;
  std::shared_ptr<std::vector<Tensor>> slots_ = std::make_shared<std::vector<Tensor>>();
  std::vector<std::vector<int32_t>> indices_;
  // Of the run in progress.
  std::vector<Span> spans_;
  int64_t num_prefill_rows_ = 0;
  size_t smallest_page_ = 0, smallest_state_ = 0;
  bool room_to_append_ = false, all_have_history_ = false;
};

}  // namespace qwenlet
