// The text of kernels/ and include/falchion/common/. The build generates the definition.
#pragma once

#include <span>

namespace falchion::detail::cuda {

struct EmbeddedFile {
  const char* name;  ///< as an #include names it
  const char* text;
};

std::span<const EmbeddedFile> embedded_files();

}  // namespace falchion::detail::cuda
