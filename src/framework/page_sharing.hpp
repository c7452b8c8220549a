// Lets another process map pages of this one.
#pragma once

#include <memory>
#include <string>

#include <holdfast/placement/range.hpp>

namespace holdfast::framework {

/// A handle for `pages`, which are whole mapped pages of `device`, side by side. It is good while
/// they stay mapped and this process lives. Equal arguments give equal handles.
std::string share_pages(int device, placement::range pages);

/// Maps the pages for `device` and its peers, until the result dies. Null if `handle` is not one
/// of `share_pages`'s kind.
std::shared_ptr<void> import_pages(const std::string& handle, int device);

}  // namespace holdfast::framework
