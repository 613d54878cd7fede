// A user's kernel on the public headers: it copies a 4-bit sub-view from each layout, as the host then does.
#include <falchion/falchion.hpp>
#include <iostream>

namespace fc = falchion;
namespace layout = fc::layout;

template <class Layout>
using Codes = fc::TensorView<fc::Float4E2M1FN, Layout>;

template <class Layout>
__global__ void widen(Codes<Layout> codes, fc::TensorView<float, layout::RowMajor> values) {
  const fc::MatrixCoord at(blockIdx.x, threadIdx.x);
  const bool inverts = codes.layout().inverse(codes.layout()(at)) == at;
  if (values.contains(at)) values.at(at) = inverts ? float(codes.subview(values.extent(), {3, 1}).at(at)) : -99;
}

template <class Layout>
int differences() {
  const fc::MatrixCoord whole(200, 10);
  const fc::MatrixCoord part(150, 7);
  const Layout packed = Layout::packed(whole);
  fc::Float4E2M1FN* bytes = nullptr;
  float* floats = nullptr;
  if (cudaMallocManaged(&bytes, packed.capacity(whole)) || cudaMallocManaged(&floats, 4 * part.product())) return 1;
  const Codes<Layout> codes(bytes, packed, whole);
  const fc::TensorView<float, layout::RowMajor> values(floats, part.column(), part);
  for (int i = 0; i < whole.product(); ++i) codes.at({i / 10, i % 10}) = fc::Float4E2M1FN::from_bits(i % 13);

  widen<<<160, 8>>>(codes, values);
  int count = cudaDeviceSynchronize();
  for (int i = 0; i < part.product(); ++i) count += floats[i] != float(codes.at({i / 7 + 3, i % 7 + 1}));
  return count;
}

int main() {
  std::cout << differences<layout::RowMajor>() + differences<layout::ColumnMajorInterleaved<4>>() +
                   differences<layout::GeneralMatrix>() + differences<layout::ScaleSwizzle>()
            << " differences\n";
}
