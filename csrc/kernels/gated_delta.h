// Gated DeltaNet: causal convolution, gates, the delta rule and the gated norm.
//
// The rule for one token is  S <- g S;  u = beta (v - S'k);  S <- S + k u';  o = S'q.
// A run of tokens touches S only twice: one product gives S'k and S'q for all of them, the earlier tokens'
// effect on the later ones comes from dot products of their keys, and a second product folds the run in.
// Drafts skip the fold. Their (k, u, g) go to a log, and the accepted ones are folded in by the next span.
#pragma once

#include "kernels/float_product.h"
#include "kernels/rows.h"

namespace qwenlet {
namespace {

constexpr int kRunTokens = 12;
static_assert(kMaxDrafts < kRunTokens && kMaxDrafts <= kWidest);

// What the fold needs from each token.
struct DeltaRecords {
  float* keys;  // [tokens, key_size], key_stride apart
  int64_t key_stride;
  float* updates;  // [tokens, value_size]
  float* decays;
};

struct DeltaScratch {
  float* keys_queries;  // [token][key, query][key_size]
  float* values;        // [token][value_size], replaced by the corrected values
  float* readings;      // [token][S'k, S'q][value_size]
  float* weighted;      // [token][strip]
  float* overlaps;      // [token][k, q][earlier token]: dot products with the earlier keys
  float* keys_across;   // [key_size][token]

  DeltaScratch(Carver& carver, const DeltaShape& s)
      : keys_queries(carver.take(kRunTokens * 2 * s.key_size)),
        values(carver.take(kRunTokens * s.value_size)),
        readings(carver.take(kRunTokens * 2 * s.value_size)),
        weighted(carver.take(kRunTokens * 64)),
        overlaps(carver.take(kRunTokens * 2 * kWidest)),
        keys_across(carver.take(s.key_size * kWidest)) {}
};

// One key head of one span. Value head v reads key head v % num_key_heads, as in GGUF.
class DeltaTask {
 public:
  DeltaTask(const GatedDelta& op, const Span& span, int64_t key_head, const DeltaScratch& scratch, ReadAhead& stream)
      : op_(op),
        s_(op.shape),
        span_(span),
        key_head_(key_head),
        scratch_(scratch),
        stream_(stream),
        channels_(delta_channels(s_)),
        heads_(reinterpret_cast<float*>(span.state + op.state_offset)),
        history_(heads_ + s_.num_value_heads * delta_head_floats(s_)) {}

  void run() {
    for (int64_t head = key_head_; head < s_.num_value_heads; head += s_.num_key_heads)
      fold(state_of(head), log_of(head), span_.num_pending, true);
    const int64_t num_kept = span_.num_tokens - span_.num_drafts;
    for (int64_t first = 0, count; first < span_.num_tokens; first += count) {
      const bool last = span_.num_tokens - first <= kRunTokens;  // the drafts must all be in the last run
      count = last ? span_.num_tokens - first : lesser(kRunTokens, num_kept - first);
      read_keys_and_queries(first, count);
      for (int64_t head = key_head_; head < s_.num_value_heads; head += s_.num_key_heads)
        advance(head, first, count, lesser(count, num_kept - first));
    }
    remember(query_channel(), s_.key_size);
    remember(key_channel(), s_.key_size);
    for (int64_t head = key_head_; head < s_.num_value_heads; head += s_.num_key_heads)
      remember(value_channel(head), s_.value_size);
  }

 private:
  int64_t query_channel() const { return key_head_ * s_.key_size; }
  int64_t key_channel() const { return (s_.num_key_heads + key_head_) * s_.key_size; }
  int64_t value_channel(int64_t head) const { return 2 * s_.num_key_heads * s_.key_size + head * s_.value_size; }
  float* state_of(int64_t head) const { return heads_ + head * delta_head_floats(s_); }  // strips of [key_size, width]

  DeltaRecords log_of(int64_t head) const {
    float* const keys = state_of(head) + s_.key_size * s_.value_size;
    return {keys, s_.key_size, keys + kMaxDrafts * s_.key_size, keys + kMaxDrafts * (s_.key_size + s_.value_size)};
  }

  // The convolution's input for a token of the span; negative tokens come before it.
  const float* input(int64_t token) const {
    return token >= 0 ? row(op_.qkv, span_.first_row + token)
                      : history_ + (span_.num_pending + s_.conv_width - 1 + token) * channels_;
  }

  // A row moves down or stays, so none is overwritten before it is read.
  void remember(int64_t channel, int64_t size) const {
    const int64_t oldest = span_.num_tokens - span_.num_drafts - (s_.conv_width - 1);
    for (int64_t token = oldest; token < span_.num_tokens; ++token)
      scale(history_ + (token - oldest) * channels_ + channel, input(token) + channel, 1.0f, size);
  }

  void convolve(int64_t token, int64_t channel, int64_t size, float* out) const {
    prefetch_bytes(input(token) + channel, kRunTokens * op_.qkv.stride * 4, size * 4);
    const float* taps[kWidestConv];
    for (int64_t tap = 0; tap < s_.conv_width; ++tap) taps[tap] = input(token + tap + 1 - s_.conv_width) + channel;
    with_constant<kWidestConv>(s_.conv_width, [&, weights = op_.conv + channel, stride = channels_](auto width) {
      for (int64_t c = 0; c < size; c += kLanes) {
        F sum = splat(0.0f);
        constexpr int kWidth = width();
        UNROLLED(tap, kWidth) sum = mul_add(load(taps[tap] + c), load(weights + tap * stride + c), sum);
        store(out + c, silu(sum));
      }
    });
  }

  void read_keys_and_queries(int64_t first, int64_t count) const {
    const int64_t size = s_.key_size;
    for (int64_t t = 0; t < count; ++t) {
      float *key = scratch_.keys_queries + 2 * t * size, *query = key + size;
      convolve(first + t, key_channel(), size, key);
      convolve(first + t, query_channel(), size, query);
      scale(key, key, 1.0f / sqrtf(dot(key, key, size) + 1e-6f), size);
      scale(query, query, 1.0f / sqrtf((dot(query, query, size) + 1e-6f) * static_cast<float>(size)), size);
      for (int64_t d = 0; d < size; ++d) scratch_.keys_across[d * kWidest + t] = key[d];
    }
    multiply(FloatProduct<float>{.a = scratch_.keys_queries,
                                 .a_row_stride = size,
                                 .a_depth_stride = 1,
                                 .b = scratch_.keys_across,
                                 .c = scratch_.overlaps,
                                 .c_stride = kWidest,
                                 .rows = 2 * count,
                                 .depth = size,
                                 .cols = kWidest});
  }

  void fold(float* state, const DeltaRecords& records, int64_t count, bool streaming) const {
    if (count == 0) return;
    const int64_t width = strip_width(s_.value_size);
    for (int64_t col = 0; col < s_.value_size; col += width) {
      float* const strip = state + col * s_.key_size;
      if (streaming) (stream_ = stream_.at(strip)).keep_up(strip + s_.key_size * width);
      float decay = 1.0f;
      for (int64_t t = count - 1; t >= 0; decay *= records.decays[t--])
        scale(scratch_.weighted + t * width, records.updates + t * s_.value_size + col, decay, width);
      multiply(FloatProduct<float>{.a = records.keys,
                                   .a_row_stride = 1,
                                   .a_depth_stride = records.key_stride,
                                   .b = scratch_.weighted,
                                   .c = strip,
                                   .c_stride = width,
                                   .rows = s_.key_size,
                                   .depth = count,
                                   .cols = width,
                                   .keep = &decay});
    }
  }

  // Tokens [first, first + count) of one value head, of which the first num_kept change its state.
  void advance(int64_t head, int64_t first, int64_t count, int64_t num_kept) const {
    const int64_t size = s_.value_size, width = strip_width(size);
    float* const state = state_of(head);
    for (int64_t col = 0; col < size; col += width) {
      multiply(FloatProduct<float>{.a = scratch_.keys_queries,
                                   .a_row_stride = s_.key_size,
                                   .a_depth_stride = 1,
                                   .b = state + col * s_.key_size,
                                   .c = scratch_.readings + col,
                                   .c_stride = size,
                                   .rows = 2 * count,
                                   .depth = s_.key_size,
                                   .cols = width,
                                   .stream = first == 0 && !span_.num_pending ? &stream_ : nullptr});
    }
    float decays[kRunTokens], since[kRunTokens],
        since_start = 1.0f;  // since[i]: the decay after token i, up to this one
    for (int64_t t = 0; t < count; ++t) {
      const int64_t token = span_.first_row + first + t;
      const float time = row(op_.alpha, token)[head] + op_.time_bias[head];
      decays[t] = expf(op_.decay_rate[head] * (time > 20.0f ? time : log1pf(expf(time))));
      since_start *= decays[t];
      for (int64_t i = 0; i < t; ++i) since[i] *= decays[t];
      since[t] = 1.0f;
      convolve(first + t, value_channel(head), size, scratch_.values + t * size);
      float* const out = scratch_.readings + (2 * t + 1) * size;
      correct(t, 1.0f / (1.0f + expf(-row(op_.beta, token)[head])), since_start, since, out);

      const float* const gate = row(op_.z, token) + head * size;
      prefetch_bytes(gate, kRunTokens * op_.z.stride * 4, size * 4);
      rms_norm(out, out, op_.norm, s_.epsilon, size);
      for (int64_t c = 0; c < size; c += kLanes)
        store(row(op_.out, token) + head * size + c, load(out + c) * silu(load(gate + c)));
    }
    fold(state, {scratch_.keys_queries, 2 * s_.key_size, scratch_.values, decays}, num_kept, false);
    const DeltaRecords log = log_of(head);
    for (int64_t t = num_kept; t < count; ++t) {
      scale(log.keys + (t - num_kept) * s_.key_size, scratch_.keys_queries + 2 * t * s_.key_size, 1.0f, s_.key_size);
      scale(log.updates + (t - num_kept) * size, scratch_.values + t * size, 1.0f, size);
      log.decays[t - num_kept] = decays[t];
    }
  }

  // Replaces token t's value by u, and turns its reading of the old state into its output.
  void correct(int64_t t, float beta, float since_start, const float* since, float* out) const {
    const int64_t size = s_.value_size;
    const float* const overlaps = scratch_.overlaps + 2 * t * kWidest;
    float with_key[kRunTokens], with_query[kRunTokens];
    for (int64_t i = 0; i <= t; ++i) {
      with_key[i] = since[i] * overlaps[i];
      with_query[i] = since[i] * overlaps[kWidest + i];
    }
    for (int64_t c = 0; c < size; c += kLanes) {
      F recalled = load(scratch_.readings + 2 * t * size + c) * splat(since_start),
        output = load(out + c) * splat(since_start);
      for (int64_t i = 0; i < t; ++i) {
        const F earlier = load(scratch_.values + i * size + c);
        recalled = mul_add(earlier, splat(with_key[i]), recalled);
        output = mul_add(earlier, splat(with_query[i]), output);
      }
      const F update = (load(scratch_.values + t * size + c) - recalled) * splat(beta);
      store(scratch_.values + t * size + c, update);
      store(out + c, mul_add(update, splat(with_query[t]), output));
    }
  }

  const GatedDelta& op_;
  const DeltaShape& s_;
  const Span& span_;
  const int64_t key_head_;
  const DeltaScratch& scratch_;
  ReadAhead& stream_;
  const int64_t channels_;
  float* const heads_;
  float* const history_;  // [conv_width - 1 + kMaxDrafts, channels]
};

void gated_delta(const GatedDelta& op, Workers& workers) {
  Carver counter{nullptr};
  const DeltaScratch counted(counter, op.shape);
  workers.run(
      op.shape.num_key_heads * op.spans.size, counter.used_bytes, [&](int64_t first, int64_t last, uint8_t* memory) {
        Carver carver{memory};
        const DeltaScratch scratch(carver, op.shape);
        ReadAhead stream;
        for (int64_t task = first; task < last; ++task)
          DeltaTask(op, op.spans.data[task / op.shape.num_key_heads], task % op.shape.num_key_heads, scratch, stream)
              .run();
      });
}

}  // namespace
}  // namespace qwenlet
