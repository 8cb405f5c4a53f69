/* The only library in `tensorflow-plugins/`. It registers nothing: Python decides what to load. */
#include "os.h"

static const char START[] =
    "def _anygpu_start():\n"
    "    try:\n"
    "        from anygpu.tensorflow.loading.startup import arm\n"
    "        arm()\n"
    "    except Exception as error:\n"
    "        import sys\n"
    "        print(f'anygpu: not in use: {error!r}', file=sys.stderr)\n"
    "globals().pop('_anygpu_start')()\n";

AG_EXPORT void TF_InitKernel(void) {
  int (*acquire)(void) = (int (*)(void))os_python_symbol("PyGILState_Ensure");
  void (*release)(int) = (void (*)(int))os_python_symbol("PyGILState_Release");
  int (*run)(const char *, void *) =
      (int (*)(const char *, void *))os_python_symbol("PyRun_SimpleStringFlags");
  if (!acquire || !release || !run) return;
  int state = acquire();
  run(START, NULL);
  release(state);
}
