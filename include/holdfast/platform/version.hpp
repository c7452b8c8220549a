#pragma once

// Every name is inside this inline namespace. Libraries that were built on different releases can
// then share a process: the dynamic linker would otherwise merge their driver tables and their
// other globals, whose layouts differ. It changes with each release.
#define HOLDFAST_RELEASE v0_2
