/* Replaces the `fwrite` that one library imports. Nothing is buffered and no descriptor changes, so
 * all else that the process prints comes out as before, also in a crash. */
#ifndef _WIN32
#define _GNU_SOURCE
#endif
#include <stdio.h>
#include <string.h>

#include "stderr_filter.h"

#if defined(_WIN32) || defined(__linux__)

typedef size_t (*writer)(const void *, size_t, size_t, FILE *);

/* The library may have another C runtime than ours. */
static writer their_fwrite;
static FILE *their_stderr;
static stderr_filter is_dropped;

static size_t filtered(const void *data, size_t size, size_t count, FILE *stream) {
  if (stream == their_stderr && is_dropped(data, size * count)) return count;
  return their_fwrite(data, size, count, stream);
}

#endif

#if defined(_WIN32)

#include <windows.h>

static void **imported(const char *library, const char *name) {
  char *const base = (char *)GetModuleHandleA(library);
  if (!base) return NULL;
  const IMAGE_NT_HEADERS *headers = (void *)(base + ((IMAGE_DOS_HEADER *)base)->e_lfanew);
  const DWORD imports = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  for (const IMAGE_IMPORT_DESCRIPTOR *from = (void *)(base + imports); imports && from->OriginalFirstThunk; from++) {
    void **slot = (void **)(base + from->FirstThunk);
    for (const ULONG_PTR *entry = (void *)(base + from->OriginalFirstThunk); *entry; entry++, slot++) {
      if (IMAGE_SNAP_BY_ORDINAL(*entry)) continue;
      if (!strcmp((const char *)((IMAGE_IMPORT_BY_NAME *)(base + *entry))->Name, name)) return slot;
    }
  }
  return NULL;
}

void filter_stderr(const char *library, stderr_filter drops) {
  void **const slot = imported(library, "fwrite"), **const streams = imported(library, "__acrt_iob_func");
  DWORD protection;
  if (is_dropped || !slot || !streams || !VirtualProtect(slot, sizeof *slot, PAGE_READWRITE, &protection)) return;
  their_fwrite = (writer)*slot;
  their_stderr = ((FILE *(*)(unsigned))*streams)(2);
  is_dropped = drops;
  InterlockedExchangePointer(slot, (void *)filtered);
  VirtualProtect(slot, sizeof *slot, protection, &protection);
}

#elif defined(__linux__)

#include <dlfcn.h>
#include <link.h>

static uintptr_t dynamic_entry(const struct link_map *library, Elf64_Sxword tag) {
  for (const Elf64_Dyn *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag == tag) return entry->d_un.d_ptr;
  return 0;
}

/* NULL too if the library is bound when it loads, since the slot is then read-only. */
static void **imported(const char *file, const char *name) {
  void *const handle = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
  struct link_map *library;
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &library)) return NULL;
  if (dynamic_entry(library, DT_FLAGS) & DF_BIND_NOW || dynamic_entry(library, DT_FLAGS_1) & DF_1_NOW) return NULL;
  const Elf64_Rela *const slots = (void *)dynamic_entry(library, DT_JMPREL);
  const Elf64_Sym *const symbols = (void *)dynamic_entry(library, DT_SYMTAB);
  const char *const names = (void *)dynamic_entry(library, DT_STRTAB);
  if ((uintptr_t)slots < library->l_addr) return NULL; /* this loader leaves offsets in the entries */
  const size_t count = dynamic_entry(library, DT_PLTRELSZ) / sizeof *slots;
  for (const Elf64_Rela *slot = slots; slot < slots + count; slot++) {
    const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(slot->r_info)];
    if (symbol->st_shndx == SHN_UNDEF && !strcmp(names + symbol->st_name, name))
      return (void **)(library->l_addr + slot->r_offset);
  }
  return NULL;
}

void filter_stderr(const char *library, stderr_filter drops) {
  void **const slot = imported(library, "fwrite");
  if (!slot) return;
  their_fwrite = fwrite; /* the slot may still hold the loader's stub, which would overwrite it */
  their_stderr = stderr;
  is_dropped = drops;
  __atomic_store_n(slot, (void *)filtered, __ATOMIC_RELEASE);
}

#else

void filter_stderr(const char *library, stderr_filter drops) { (void)library, (void)drops; }

#endif
