cmake_minimum_required(VERSION 3.19)
project(anygpu LANGUAGES NONE)

# Few Windows machines have a C compiler, so pyproject.toml brings zig's there.
option(ANYGPU_ZIG "Build Windows DLLs with the ziglang package" ${CMAKE_HOST_WIN32})

if(NOT ANYGPU_ZIG)
  enable_language(C)
  if(NOT WIN32)
    find_package(Threads REQUIRED)
    link_libraries(Threads::Threads ${CMAKE_DL_LIBS})
  endif()
endif()

function(native_library library destination)
  if(ANYGPU_ZIG)
    set(dll "${CMAKE_CURRENT_BINARY_DIR}/lib${library}.dll")
    # As a build rule, this would pass through cmd.exe, which misreads some letters of a path.
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -m ziglang cc -target x86_64-windows-gnu -std=gnu11 -O2 -s
              -shared -o "${dll}" ${ARGN}
      COMMAND_ERROR_IS_FATAL ANY)
    install(FILES "${dll}" DESTINATION ${destination})
    return()
  endif()
  add_library(${library} SHARED ${ARGN})
  set_target_properties(${library} PROPERTIES PREFIX lib C_STANDARD 11 C_VISIBILITY_PRESET hidden)
  if(NOT MSVC)
    # The last two are what MSVC rejects.
    target_compile_options(${library} PRIVATE -Wall -Wextra -Wvla -Wpointer-arith)
  endif()
  if(MINGW)
    target_link_options(${library} PRIVATE -static)  # users have no libgcc DLL
  endif()
  install(TARGETS ${library} LIBRARY DESTINATION ${destination} RUNTIME DESTINATION ${destination})
endfunction()

set(native "${CMAKE_CURRENT_SOURCE_DIR}/src/anygpu/native")
string(REGEX REPLACE "([][*?])" "[\\1]" literal "${native}")  # a folder's name is no pattern
file(GLOB_RECURSE shim CONFIGURE_DEPENDS "${literal}/*.c")
list(REMOVE_ITEM shim "${native}/stub.c")
native_library(anygpu anygpu/native ${shim})
native_library(anygpu_stub tensorflow-plugins "${native}/stub.c" "${native}/os.c")
