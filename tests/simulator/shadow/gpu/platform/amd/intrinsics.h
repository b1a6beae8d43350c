#pragma once

#include "simulator/amd_builtins.h"
#include "simulator/intrinsics.h"
