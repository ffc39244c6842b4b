// A matmul's input whose RMSNorm or SwiGLU is still to be applied, fused into the kernel that reads it.
#pragma once
#include "common.cuh"

enum FusedOp { COPY, RMS_NORM, SWIGLU };

struct LazyOperand {
    const float* values;
    // The norm's weights, or the "up" half of the first token's row; `values` for a COPY.
    const float* factors;
    FusedOp op;
    int pitch;  // floats from one token's values to the next's
    int columns;
    float epsilon;

    __device__ LazyOperand of_token(int token) const {
        u64 offset = u64(token) * pitch;
        return {values + offset, factors + (op == RMS_NORM ? 0 : offset), op, pitch, columns, epsilon};
    }

    // An element, without the factor `inv_rms`, which is known only after the whole row.
    __device__ float combine(float value, float factor) const {
        if (op == SWIGLU) value = __fdividef(value, 1 + __expf(-value));
        return op == COPY ? value : value * factor;
    }

    __device__ float inv_rms(float sum_of_squares) const {
        return op == RMS_NORM ? rsqrtf(sum_of_squares / columns + epsilon) : 1;
    }
};
