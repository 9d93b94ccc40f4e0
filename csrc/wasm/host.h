// The functions that JavaScript gives the module: see site/web/machine/module.js.
#pragma once

#define QWENLET_IMPORT(name) extern "C" __attribute__((import_module("host"), import_name(#name)))
#define QWENLET_EXPORT(name) extern "C" __attribute__((export_name(#name)))

// These two throw in JavaScript. No destructor runs on the way out.
QWENLET_IMPORT(refuse) void host_refuse(const char* reason) __attribute__((noreturn));
QWENLET_IMPORT(out_of_memory) void host_out_of_memory() __attribute__((noreturn));

// Has a worker call run_thread(body), on the stack that ends at this address.
QWENLET_IMPORT(start_thread) void host_start_thread(void* body, void* stack_end);
QWENLET_IMPORT(seconds) double host_seconds();
QWENLET_IMPORT(exp) double host_exp(double x);
QWENLET_IMPORT(log2) double host_log2(double x);
QWENLET_IMPORT(log1p) double host_log1p(double x);
