// Replaces the *_cpu.cpp files, so that CPU tensors are dispatched to the CUDA kernels.
#include "kernels.h"

#define gpu cpu
#include "assignment.cu"
#include "attention.cu"
#include "hull.cu"
