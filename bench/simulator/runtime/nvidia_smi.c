// The program nvidia-smi, with which launch scripts count the GPUs and libraries read their memory.
// It answers --query-gpu, and to anything else it lists the GPUs as -L does.
#include "machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Returns the value of an option, whether it follows "=" or is the next argument, or else NULL.
static const char *option(char **arguments, const char *name) {
    size_t length = strlen(name);
    for (; *arguments; arguments++) {
        if (strncmp(*arguments, name, length)) continue;
        if ((*arguments)[length] == '=') return *arguments + length + 1;
        if (!(*arguments)[length]) return arguments[1];
    }
    return NULL;
}

static void print_field(const char *field, int gpu, bool has_units) {
    char uuid[UUID_TEXT_BYTES];
    uuid_text(gpu, uuid);
    const char *mebibytes = has_units ? "%zu MiB" : "%zu";
    if (!strcmp(field, "index")) printf("%d", gpu);
    else if (!strcmp(field, "count")) printf("%d", find_gpus().count);
    else if (!strcmp(field, "name") || !strcmp(field, "gpu_name")) printf(GPU_NAME);
    else if (!strcmp(field, "uuid") || !strcmp(field, "gpu_uuid")) printf("%s", uuid);
    else if (!strcmp(field, "driver_version")) printf(DRIVER_VERSION);
    else if (!strcmp(field, "compute_cap")) printf("%d.%d", CAPABILITY_MAJOR, CAPABILITY_MINOR);
    else if (!strcmp(field, "memory.total")) printf(mebibytes, total_memory() >> 20);
    else if (!strcmp(field, "memory.free")) printf(mebibytes, free_memory() >> 20);
    else if (!strcmp(field, "memory.used")) printf(mebibytes, (total_memory() - free_memory()) >> 20);
    else if (!strncmp(field, "utilization.", 12)) printf(has_units ? "0 %%" : "0");
    else if (!strncmp(field, "temperature.", 12)) printf("0");
    else printf("[N/A]");
}

// Prints a GPU's line of a query, or for the GPU -1 the line of headings.
static void print_line(const char *query, int gpu, bool has_units) {
    char *fields = strdup(query);
    const char *separator = "";
    for (char *field = strtok(fields, ", "); field; field = strtok(NULL, ", ")) {
        printf("%s%s", separator, gpu < 0 ? field : "");
        if (gpu >= 0) print_field(field, gpu, has_units);
        separator = ", ";
    }
    putchar('\n');
    free(fields);
}

// `chosen` lists indices or UUIDs.
static bool is_chosen(const char *chosen, int gpu, const char *uuid) {
    if (!chosen || strstr(chosen, uuid)) return true;
    for (const char *entry = chosen; entry; entry = strchr(entry, ',')) {
        if (*entry == ',') entry++;
        if (*entry != 'G' && atoi(entry) == gpu) return true;
    }
    return false;
}

int main(int count, char **arguments) {
    const char *query = option(arguments, "--query-gpu"), *format = option(arguments, "--format");
    const char *chosen = option(arguments, "--id") ? option(arguments, "--id") : option(arguments, "-i");
    if (option(arguments, "--query-compute-apps")) return 0;
    if (!format) format = "";
    if (query && !strstr(format, "noheader")) print_line(query, -1, false);
    for (int gpu = 0; gpu < find_gpus().count; gpu++) {
        char uuid[UUID_TEXT_BYTES];
        uuid_text(gpu, uuid);
        if (!is_chosen(chosen, gpu, uuid)) continue;
        if (query)
            print_line(query, gpu, !strstr(format, "nounits"));
        else
            printf("GPU %d: " GPU_NAME " (UUID: %s)\n", gpu, uuid);
    }
    return 0;
}
