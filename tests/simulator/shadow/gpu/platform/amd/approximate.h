#pragma once

#include "simulator/approximate.h"
