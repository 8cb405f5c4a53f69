/* Seeing Ctrl-C while Python's main thread is inside TensorFlow, where it runs no handler.
 *
 * Our handler notes the time and passes the signal on. The note is withdrawn as soon as the main
 * thread runs Python again, so an interrupt that has been dealt with cancels nothing later. */
#include <signal.h>

#include "device/device.h"

enum { GRACE = 300000000 }; /* nanoseconds, in which a step may still end by itself, and whole */

typedef void (*handler)(int);

static handler pythons_handler;
static handler (*get_handler)(int), (*set_handler)(int, handler);
static int (*call_on_main_thread)(int (*)(void *), void *);
static volatile int64_t pressed_at;

static int withdraw(void *unused) {
  (void)unused;
  os_store(&pressed_at, 0);
  return 0;
}

static void on_interrupt(int number) {
  if (!os_load(&pressed_at)) {
    os_store(&pressed_at, os_nanoseconds());
    if (call_on_main_thread(withdraw, NULL)) withdraw(NULL);
  }
  pythons_handler(number);
  /* On Windows, Python's handler installs itself again. */
  if (get_handler(number) == pythons_handler) set_handler(number, on_interrupt);
}

/* Another library's handler may want three arguments. */
static bool takes_one_argument(void) {
#ifdef SA_SIGINFO
  struct sigaction current;
  return !sigaction(SIGINT, NULL, &current) && !(current.sa_flags & SA_SIGINFO);
#else
  return true;
#endif
}

void ag_watch_interrupts(void) {
  if (!pythons_handler) {
    get_handler = (handler(*)(int))os_python_symbol("PyOS_getsig");
    set_handler = (handler(*)(int, handler))os_python_symbol("PyOS_setsig");
    call_on_main_thread = (int (*)(int (*)(void *), void *))os_python_symbol("Py_AddPendingCall");
    if (!get_handler || !set_handler || !call_on_main_thread || !takes_one_argument()) return;
    const handler found = get_handler(SIGINT);
    if (found == SIG_DFL || found == SIG_IGN || found == SIG_ERR) return;
    pythons_handler = found;
  }
  /* Any other handler may be one that calls ours. */
  if (get_handler(SIGINT) == pythons_handler) set_handler(SIGINT, on_interrupt);
}

void interrupt_again(void) {
  void (*simulate)(void) = (void (*)(void))os_python_symbol("PyErr_SetInterrupt");
  if (pythons_handler && get_handler(SIGINT) == on_interrupt) on_interrupt(SIGINT);
  else if (simulate) simulate();
}

/* A step may be several of our kernels, on several threads and devices. */
enum { REMEMBERED_STEPS = 251 };
static volatile int64_t committed_steps[REMEMBERED_STEPS];
static AG_THREAD_LOCAL int64_t current_step;

static volatile int64_t *place_of_step(void) { return &committed_steps[(uint64_t)current_step % REMEMBERED_STEPS]; }

void interrupts_enter_step(int64_t step) { current_step = step; }

void interrupts_commit(void) {
  if (current_step) os_store(place_of_step(), current_step);
}

int ag_is_committed(void) { return current_step && os_load(place_of_step()) == current_step; }

int ag_is_interrupted(void) {
  const int64_t pressed = os_load(&pressed_at);
  return pressed && os_nanoseconds() - pressed > GRACE && !ag_is_committed();
}
