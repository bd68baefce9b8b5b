#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace shunter {

// The tables that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace shunter
