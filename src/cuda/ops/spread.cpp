#include "cuda/ops/spread.hpp"

#include <bit>

#include "core/check.hpp"
#include "core/strides.hpp"

namespace falchion::detail::cuda {

RowAccess access_to(const Rows& rows, int length) {
  if (!rows.data) return RowAccess::kAligned;
  if (rows.column_stride != bytes_of(rows.dtype)) return RowAccess::kStrided;
  if (!has_aligned_rows(rows, lesser(length * bytes_of(rows.dtype), kVectorBytes))) return RowAccess::kShifted;
  return rows.width % length == 0 ? RowAccess::kAligned : RowAccess::kRagged;
}

RowAccess access_to(const QuantizedRows& q, int length) {
  return access_to(q.data, length / info_of(q.format).elements_per_byte());
}

Spread spread_of(int64_t width, DType dtype, RowAccess access, const Machine& machine, const SpreadLimits& limits) {
  constexpr int kUsualThreads = 256;
  constexpr int kMostThreads = 512;

  // As rows grow they get more threads, then more chunks a thread, then more CTAs, and only then larger CTAs: an SM
  // needs several, so that some load while others wait for their sums.
  Spread spread{.access = access, .length = chunk_length(dtype)};
  const auto chunks = uint64_t(ceil_div(greater(width, 1), spread.length));
  const auto cta_chunks = uint64_t(kUsualThreads) * limits.most_chunks;
  uint64_t ctas = std::bit_ceil(ceil_div(chunks, cta_chunks));
  // Clusters of more than two leave SMs idle. Twice the threads fill an SM as well as two CTAs, if nearly all are used.
  if (limits.persistent && ctas > 2 && 8 * chunks >= 7 * ctas * cta_chunks) ctas /= 2;
  spread.cluster = ctas == 1 ? 1 : int(lesser(ctas, machine.largest_cluster()));
  const uint64_t per_cta = ceil_div(chunks, spread.cluster);
  const uint64_t threads =
      greater(lesser(ceil_div(per_cta, limits.usual_chunks), kUsualThreads), ceil_div(per_cta, limits.most_chunks));
  // Two lanes move a whole sector of 32 bytes.
  spread.threads = int(threads <= 32 ? std::bit_ceil(greater(threads, lesser(per_cta, 2)))
                                     : lesser(round_up(threads, 32), kMostThreads));
  const uint64_t each = ceil_div(per_cta, spread.threads);
  spread.streaming = each > uint64_t(limits.most_chunks);
  spread.chunks = spread.streaming ? limits.usual_chunks : int(each);
  if (spread.threads > 32 && !spread.streaming) spread.threads = int(round_up(ceil_div(per_cta, each), 32));
  spread.rows = spread.cluster > 1 ? 1 : greater(limits.smallest_cta / spread.threads, 1);
  return spread;
}

std::string label(RowAccess access) {
  constexpr const char* kLabels[] = {"", "_ragged", "_shifted", "_strided"};
  return kLabels[int(access)];
}

std::string label(const Spread& s) {
  return concat("_t", s.threads, 'x', s.chunks, s.cluster > 1 ? concat("_cluster", s.cluster) : "",
                s.streaming ? "_streaming" : "", label(s.access));
}

}  // namespace falchion::detail::cuda
