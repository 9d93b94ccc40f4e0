// What the kernels need to know of heap.cpp.
#pragma once

#include <cstdint>

// The memory from here on has never been used. It changes only while no kernel runs.
extern uintptr_t heap_end;
