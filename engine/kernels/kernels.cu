// Every kernel, as one module. `make generate` compiles it into kernels.ptx.
#include "admit.cu"
#include "evict.cu"
#include "gather.cu"
#include "locate.cu"
#include "pool.cu"
#include "records.cu"
#include "reduce.cu"
#include "step.cu"
