#pragma once

#include "simulator/intrinsics.h"
