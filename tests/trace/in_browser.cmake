# Plots data/version_1.csv with TOOL, then runs page_checks.js on the page in BROWSER.
if(NOT BROWSER)
  message("Skipped: neither Chromium nor Chrome is installed")
  return()
endif()

set(page ${CMAKE_CURRENT_BINARY_DIR}/checked_page.html)
execute_process(COMMAND ${TOOL} plot ${CMAKE_CURRENT_LIST_DIR}/data/version_1.csv -o ${page}
                COMMAND_ERROR_IS_FATAL ANY)
file(READ ${CMAKE_CURRENT_LIST_DIR}/page_checks.js checks)
string(REPLACE "</" "<\\/" checks "${checks}")
string(REPLACE "<!" "<\\!" checks "${checks}")
file(APPEND ${page} "<script>${checks}</script>")

# Chromium's sandbox refuses to start as root, which containers usually are.
execute_process(
  COMMAND ${BROWSER} --headless --no-sandbox --disable-gpu --window-size=1280,1000
          --disable-background-networking "--host-resolver-rules=MAP * ~NOTFOUND"
          --user-data-dir=${CMAKE_CURRENT_BINARY_DIR}/browser_profile --dump-dom file://${page}
  OUTPUT_VARIABLE document ERROR_VARIABLE log TIMEOUT 120)
string(REGEX MATCH "<title>[^<]*" title "${document}")
if(NOT title STREQUAL "<title>verdict: passed")
  message(FATAL_ERROR "${title}\n${log}")
endif()
