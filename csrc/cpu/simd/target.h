// Compiles a stretch of one file for more instructions than the build's baseline.
//
// A compiler flag would also reach the inline functions of shared headers, and the linker could
// then keep a copy of one that other CPUs cannot run. So every header that the templates of this
// folder need is included here, before the stretch begins.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/epilogue.h"
#include "cpu/kernels.h"

#ifdef __x86_64__
// GCC 12 takes the undefined vectors in its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define CK_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define CK_BEGIN_TARGET(features) \
  CK_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CK_END_TARGET CK_PRAGMA(clang attribute pop)
#else
#define CK_BEGIN_TARGET(features) CK_PRAGMA(GCC push_options) CK_PRAGMA(GCC target(features))
#define CK_END_TARGET CK_PRAGMA(GCC pop_options)
#endif

// Arrays of vectors stay in registers only if every index is a constant.
#define CK_INLINE __attribute__((always_inline)) inline
#define CK_NO_UNROLL CK_PRAGMA(GCC unroll 1)
#ifdef __SANITIZE_ADDRESS__
#define CK_UNROLL  // instrumenting every copy of a loop's body takes minutes
#else
#define CK_UNROLL CK_PRAGMA(GCC unroll 16)
#endif
