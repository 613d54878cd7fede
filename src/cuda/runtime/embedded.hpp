// The text of kernels/ and include/falchion/common/. The build generates the definition.
#pragma once

#include <span>

namespace falchion::detail::cuda {

struct EmbeddedFile {
  const char* name;  ///< as an #include names it
  const char* text;
};

std::span<const EmbeddedFile> embedded_files();

/// Half of the SHA-256 of their names and texts, in hex.
const char* embedded_digest();

}  // namespace falchion::detail::cuda
