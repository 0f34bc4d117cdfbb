/* A stand-in for the CUDA driver, beneath the real cuda-bindings. It holds the one graph that is being captured. */

#include <cuda.h>
#include <string.h>

enum { MOST = 65536 };
struct CUgraphNode_st {
    CUgraphNodeType type;
    const char *name;
    unsigned grid;
};

static struct CUgraphNode_st nodes[MOST];
static CUgraphNode frontier;
static CUgraphEdgeData edge_data;
static size_t count;
static int capturing;

void stand_in_capture(int on) { capturing = on, count = 0; }

/* Each node follows the one before. `name` must outlive the graph. */
void stand_in_add_node(int type, const char *name, unsigned grid) {
    if (count < MOST) *(frontier = &nodes[count++]) = (struct CUgraphNode_st){type, name, grid};
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **after, const CUgraphEdgeData **data, size_t *n) {
    if (stream) return CUDA_ERROR_INVALID_VALUE;
    *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    if (capturing) *id = 1, *graph = (CUgraph)nodes, *after = &frontier, *data = &edge_data, *n = count > 0;
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *out, size_t *n) {
    for (size_t at = 0; out && at < *n && at < count; at++) out[at] = &nodes[count - 1 - at]; /* in no promised order */
    *n = count;
    return graph == (CUgraph)nodes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode *from, CUgraphNode *to, CUgraphEdgeData *data, size_t *n) {
    size_t edges = count ? count - 1 : 0;
    for (size_t at = 0; from && at < *n && at < edges; at++) from[at] = &nodes[at], to[at] = &nodes[at + 1];
    *n = edges;
    return graph == (CUgraph)nodes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
    *type = node->type;
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *out) {
    *out = (CUDA_KERNEL_NODE_PARAMS){(CUfunction)node->name, node->grid, 1, 1, 128, 1, 1};
    return node->type == CU_GRAPH_NODE_TYPE_KERNEL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncGetName(const char **name, CUfunction function) {
    *name = (const char *)function;
    return CUDA_SUCCESS;
}

#define OFFER(call) \
    if (!strcmp(name, #call)) *found = (void *)call

CUresult cuGetProcAddress(const char *name, void **found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *found = NULL;
    OFFER(cuStreamGetCaptureInfo);
    OFFER(cuGraphGetNodes);
    OFFER(cuGraphGetEdges);
    OFFER(cuGraphNodeGetType);
    OFFER(cuGraphKernelNodeGetParams);
    OFFER(cuFuncGetName);
    return *found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
