/* SiLU, x / (1 + exp(-x)), and its backward pass, on contiguous float arrays. */

#include <math.h>
#include <stddef.h>

static float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

void silu_forward(size_t n, const float *x, float *y) {
    for (size_t i = 0; i < n; i++) y[i] = x[i] * sigmoid(x[i]);
}

void silu_backward(size_t n, const float *grad_y, const float *x, float *grad_x) {
    for (size_t i = 0; i < n; i++) {
        float s = sigmoid(x[i]);
        grad_x[i] = grad_y[i] * s * (1.0f + x[i] * (1.0f - s));
    }
}
