# Joins the files of page/ into one page, as a string literal that html.cpp includes.

block()
  set(folder ${CMAKE_CURRENT_LIST_DIR}/page)
  set(scripts format.js dom.js table.js summary.js usage.js roofline.js timeline.js ranks.js run.js main.js)

  file(READ ${folder}/page.css style)
  set(script "")
  foreach(name IN LISTS scripts)
    file(READ ${folder}/${name} text)
    string(APPEND script "${text}\n")
  endforeach()
  file(READ ${folder}/page.html page)
  string(REPLACE "/* page.css */" "${style}" page "${page}")
  string(REPLACE "/* scripts */" "${script}" page "${page}")

  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  file(CONFIGURE OUTPUT ${generated}/page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
  target_include_directories(mfuse_report SYSTEM PRIVATE ${generated})
  file(GLOB sources ${folder}/*)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
endblock()
