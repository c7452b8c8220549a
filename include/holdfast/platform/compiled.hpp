// Whether a file gets the definitions of the slow paths.
#pragma once

/// Note [Compiled]
/// A handle reaches all of a resource but an arena's hot path through virtual functions, so only
/// the functions that make a resource need its implementation. They, and the other functions that
/// are slow to compile and seldom run, are marked `HOLDFAST_SLOW`. With `HOLDFAST_COMPILED` the
/// headers only declare them, and src/compiled defines them once. They are hidden there because
/// each shared object may have a driver table of its own, which only its own copy fills.
#ifdef HOLDFAST_COMPILED
#define HOLDFAST_SLOW __attribute__((visibility("hidden")))
#else
#define HOLDFAST_SLOW inline
#define HOLDFAST_DEFINES_SLOW_PATHS
#endif
