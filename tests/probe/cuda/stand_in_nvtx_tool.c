/* A stand-in for Nsight Systems: NVTX loads it as it would that tool, and it prints each range. */
#include <stdio.h>
#include <string.h>
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static uint64_t ranges;

static nvtxDomainHandle_t create_domain(const char *name) { return (nvtxDomainHandle_t)1; }

static nvtxStringHandle_t register_string(nvtxDomainHandle_t domain, const char *text) {
    return (nvtxStringHandle_t)strdup(text);
}

static nvtxRangeId_t start(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *event) {
    printf("start %lu %s\n", ++ranges, (const char *)event->message.registered);
    return ranges;
}

static void end(nvtxDomainHandle_t domain, nvtxRangeId_t range) { printf("end %lu\n", range); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
    const NvtxExportTableCallbacks *callbacks = export_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned int size;
    callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
    *table[NVTX_CBID_CORE2_DomainRegisterStringA] = (NvtxFunctionPointer)register_string;
    *table[NVTX_CBID_CORE2_DomainRangeStartEx] = (NvtxFunctionPointer)start;
    *table[NVTX_CBID_CORE2_DomainRangeEnd] = (NvtxFunctionPointer)end;
    return 1;
}
