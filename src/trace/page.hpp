#pragma once

#include <string>
#include <string_view>

#include "trace.hpp"

namespace holdfast::trace {

/// One self-contained HTML page, under 5 MB however long the trace is.
std::string render_page(const recording& trace, std::string_view title);

}  // namespace holdfast::trace
