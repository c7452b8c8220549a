// The default resource of each device, once in a process.
//
// Note [Nothing is destroyed at exit]
// Frees arrive from static destructors, from threads that outlive main and from an interpreter's
// shutdown, in any order with the driver's own end. So no default is ever destroyed, and no global
// in this library has a destructor. The operating system takes the memory back.
#pragma once

#include <vector>

#include <holdfast/driver/device.hpp>

#include "resource.hpp"

namespace holdfast::c_api {

holdfast_resource& default_of(int device);
void replace_default(holdfast_resource& next);

/// A default that can no longer be replaced. A framework's free names only the device, and may
/// come from any thread at any time.
struct fixed_default {
  holdfast_resource& resource;
  driver::device device;
};

const fixed_default& fix_default(int device);
std::vector<holdfast_resource*> fixed_defaults();

}  // namespace holdfast::c_api
