#include "cuda/ops/spread.hpp"

#include <bit>
#include <cstdlib>

#include "core/check.hpp"
#include "core/strides.hpp"

namespace falchion::detail::cuda {

int dev_tune(const char* name, int otherwise) {
  static const bool on = std::getenv("FALCHION_DEV");
  const char* text = on ? std::getenv(name) : nullptr;
  return text ? std::atoi(text) : otherwise;
}

RowAccess access_to(const Rows& rows, int length) {
  if (!rows.data) return RowAccess::kAligned;
  if (rows.column_stride != bytes_of(rows.dtype)) return RowAccess::kStrided;
  const bool whole_chunks = rows.width % length == 0;
  return whole_chunks && has_aligned_rows(rows, lesser(length * bytes_of(rows.dtype), kVectorBytes))
             ? RowAccess::kAligned
             : RowAccess::kShifted;
}

RowAccess access_to(const QuantizedRows& q, int length) {
  return access_to(q.data, length / info_of(q.format).elements_per_byte());
}

Spread spread_of(int64_t width, DType dtype, RowAccess access, int sm, const SpreadLimits& limits) {
  const int kFewestChunks = dev_tune("T_FEW", 2);
  const int kUsualThreads = dev_tune("T_USUAL", 256);
  const int kMostThreads = dev_tune("T_THREADS", 512);
  const int most_chunks = dev_tune("T_MOST", limits.most_chunks);

  // As rows grow they get more threads, then more chunks a thread, then more CTAs, and only then larger CTAs: an SM
  // needs several, so that some load while others wait for their sums.
  Spread spread{.access = access, .length = chunk_length(dtype)};
  const auto chunks = uint64_t(ceil_div(greater(width, 1), spread.length));
  spread.cluster = int(
      lesser(std::bit_ceil(ceil_div(chunks, kUsualThreads * most_chunks)), dev_tune("T_CLUSTER", largest_cluster(sm))));
  const uint64_t per_cta = ceil_div(chunks, spread.cluster);
  const uint64_t threads =
      greater(lesser(ceil_div(per_cta, kFewestChunks), kUsualThreads), ceil_div(per_cta, most_chunks));
  spread.threads = int(threads <= 32 ? std::bit_ceil(threads) : lesser(round_up(threads, 32), kMostThreads));
  const uint64_t each = ceil_div(per_cta, spread.threads);
  spread.streaming = each > uint64_t(most_chunks);
  spread.chunks = spread.streaming ? limits.streamed_chunks : int(each);
  if (spread.threads > 32 && !spread.streaming) spread.threads = int(round_up(ceil_div(per_cta, each), 32));
  if (const int ch = dev_tune("T_CH", 0)) {
    spread.cluster = dev_tune("T_CL", 1);
    spread.streaming = false;
    spread.chunks = ch;
    const uint64_t t = ceil_div(chunks, ch * spread.cluster);
    spread.threads = int(t <= 32 ? std::bit_ceil(t) : round_up(t, 32));
  }
  spread.rows = greater(dev_tune("T_CTA", limits.smallest_cta) / spread.threads, 1);
  spread.resident = greater(dev_tune("T_RES", 0) / (spread.threads * spread.rows), 1);
  spread.tune = dev_tune("T_TUNE", spread.chunks <= 4);
  return spread;
}

std::string label(RowAccess access) {
  constexpr const char* kLabels[] = {"", "_shifted", "_strided"};
  return kLabels[int(access)];
}

std::string label(const Spread& s) {
  return concat("_t", s.threads, 'x', s.chunks, s.cluster > 1 ? concat("_cluster", s.cluster) : "",
                s.streaming ? "_streaming" : "", label(s.access));
}

}  // namespace falchion::detail::cuda
