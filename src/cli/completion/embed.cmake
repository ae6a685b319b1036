# The shells' scripts, as the entries of a map that completion_command.cpp includes.

block()
  set(entries "")
  foreach(shell IN ITEMS bash zsh fish)
    set(source ${CMAKE_CURRENT_LIST_DIR}/mfuse.${shell})
    file(READ ${source} script)
    string(APPEND entries "{\"${shell}\", R\"script(${script})script\"},\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  endforeach()
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  file(CONFIGURE OUTPUT ${generated}/completion_scripts.inc CONTENT "@entries@" @ONLY)
  set_property(SOURCE completion_command.cpp PROPERTY INCLUDE_DIRECTORIES ${generated})
endblock()
