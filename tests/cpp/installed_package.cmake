# Installs LIBRARY_BUILD, moves the prefix, and builds and runs a copy of EXAMPLES against it, away from the source tree.
execute_process(COMMAND mktemp -d OUTPUT_VARIABLE work OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

function(fail reason)
  file(REMOVE_RECURSE "${work}")
  message(FATAL_ERROR "${reason}")
endfunction()

# Sets `output` to what the command printed.
function(run)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE result OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT result EQUAL 0)
    list(JOIN ARGN " " command)
    fail("${command} gave ${result}:\n${output}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

set(prefix "${work}/moved prefix")
run("${CMAKE_COMMAND}" --install "${LIBRARY_BUILD}" --config "${CONFIG}" --component cpp --prefix "${work}/prefix")
file(RENAME "${work}/prefix" "${prefix}")

# A path into either tree would work here, and nowhere else.
cmake_path(GET EXAMPLES PARENT_PATH library_source)
file(GLOB_RECURSE package_files "${prefix}/*.cmake")
foreach(file IN LISTS package_files)
  file(READ "${file}" text)
  foreach(tree IN ITEMS "${library_source}" "${LIBRARY_BUILD}")
    string(FIND "${text}" "\"${tree}/" position)
    if(position GREATER -1)
      fail("${file} refers to ${tree}")
    endif()
  endforeach()
endforeach()

file(COPY "${EXAMPLES}" DESTINATION "${work}")
run("${CMAKE_COMMAND}" -S "${work}/examples" -B "${work}/build" -G "${GENERATOR}" "-DCMAKE_MAKE_PROGRAM=${MAKE_PROGRAM}"
    "-DCMAKE_CXX_COMPILER=${COMPILER}" "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_RUNTIME_OUTPUT_DIRECTORY=$<1:${work}>")
run("${CMAKE_COMMAND}" --build "${work}/build")

# The example compares the CPU's results with the checkpoint's own, and a GPU's with the CPU's.
set(layers model.layers.0.mlp model.layers.1.mlp)
set(checked "[^\n]*mlp: y\\[0\\] = [^\n]*, off by [^\n]*\n")
foreach(producer IN ITEMS compressed-tensors modelopt)
  run("${work}/layer" "${work}/examples/checkpoints/${producer}.safetensors" ${layers})
  if(NOT output MATCHES "cpu${checked}cpu${checked}(no GPU is used|.*cuda${checked}cuda${checked})")
    fail("the example printed:\n${output}")
  endif()
endforeach()

function(expect_refusal cause)
  execute_process(COMMAND "${work}/layer" ${ARGN} RESULT_VARIABLE result OUTPUT_QUIET ERROR_VARIABLE errors)
  if(NOT (result EQUAL 1 AND errors MATCHES "${cause}"))
    fail("for ${ARGN} the example gave ${result}:\n${errors}")
  endif()
endfunction()
expect_refusal("no quantized model.layers.2.mlp.gate_proj" "${work}/examples/checkpoints" model.layers.2.mlp)
expect_refusal("cannot be read as safetensors: it ends within its header" "${work}/examples/layer.cpp" ${layers})
file(REMOVE_RECURSE "${work}")
