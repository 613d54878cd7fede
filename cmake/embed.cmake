# Writes OUTPUT, which defines embedded_files() as the text of the device code under ROOT.
set(entries "")
macro(embed folder pattern)
  file(GLOB_RECURSE names RELATIVE "${ROOT}/${folder}" "${ROOT}/${folder}/${pattern}")
  foreach(name IN LISTS names)
    file(READ "${ROOT}/${folder}/${name}" text)
    string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
endmacro()
embed(include "falchion/common/*.hpp")
embed("" "common/*.hpp")
embed(kernels "*.cuh")
string(SHA256 digest "${entries}")
string(SUBSTRING "${digest}" 0 32 digest)

file(WRITE "${OUTPUT}" "#include \"cuda/runtime/embedded.hpp\"

namespace falchion::detail::cuda {

static constexpr EmbeddedFile kFiles[] = {
${entries}};

std::span<const EmbeddedFile> embedded_files() { return kFiles; }

const char* embedded_digest() { return \"${digest}\"; }

}
")
