#pragma once

// A missing file ends the compilation at once, where `#error` would be followed by hundreds more.
#if __cplusplus <= 201703L
#include "holdfast needs C++20; compile with -std=c++20"
#endif

#include <holdfast/platform/compiled.hpp>

// Every name is inside this inline namespace. Libraries that were built on different releases can
// then share a process: the dynamic linker would otherwise merge their driver tables and their
// other globals, whose layouts differ. It changes with each release.
#define HOLDFAST_RELEASE v0_2
