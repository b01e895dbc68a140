"""The edits that let Horovod 0.28.1 build and launch with today's PyTorch, compilers and MPI."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import JobError


@dataclass(frozen=True)
class Edit:
    """Replace `old`, which must occur exactly once in the file at `path`, with `new`."""

    purpose: str
    path: str
    old: str
    new: str


BUILD_EDITS = (
    Edit(
        "C++17 for the core and Gloo",
        "CMakeLists.txt",
        "project(horovod CXX)\n\nset(CMAKE_CXX_STANDARD 14)",
        "project(horovod CXX)\n\nset(CMAKE_CXX_STANDARD 17)",
    ),
    Edit(
        "the C++ standard that torch's headers ask for",
        "horovod/torch/CMakeLists.txt",
        "set(CMAKE_CXX_STANDARD 14)",
        "set(CMAKE_CXX_STANDARD $ENV{HVDTRAIN_CXX_STANDARD})",
    ),
    Edit(
        "standard headers that gcc 13 and later no longer include by accident",
        "CMakeLists.txt",
        "-Wall -ftree-vectorize",
        "-ftree-vectorize -include array -include cstdint -include stdexcept -include string",
    ),
    Edit(
        "the same for the CUDA kernels, which do not get the C++ flags",
        "horovod/common/message.h",
        "#include <string>\n",
        "#include <cstdint>\n#include <string>\n",
    ),
    Edit(
        "no assignment to a constant, which gcc 15 refuses even in an unused template",
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "  const size_type count_;",
        "  size_type count_;",
    ),
    Edit(
        "a minimum version that CMake 4 accepts",
        "third_party/gloo/CMakeLists.txt",
        "cmake_minimum_required(VERSION 2.8.12 FATAL_ERROR)",
        "cmake_minimum_required(VERSION 3.10)",
    ),
    Edit(
        "Python's headers without distutils",
        "horovod/torch/CMakeLists.txt",
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
    Edit(
        "no debug information",
        "setup.py",
        "else 'RelWithDebInfo'",
        "else 'Release'",
    ),
    Edit(
        "no instructions that only the building host's CPU may have",
        "CMakeLists.txt",
        'set_build_arch_flags("${ARCH_FLAGS}")\n',
        "",
    ),
    Edit(
        "run paths that hold in any environment",
        "horovod/torch/CMakeLists.txt",
        'PROPERTIES PREFIX "")',
        'PROPERTIES PREFIX ""\n'
        '    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ENV{HVDTRAIN_RUN_PATH}")',
    ),
    Edit(
        "no search for a CUDA compiler: a GPU build names its own",
        "CMakeLists.txt",
        "check_language(CUDA)\nif(NOT CMAKE_CUDA_COMPILER)",
        "if(FALSE)",
    ),
    Edit(
        "a CPU build stays one beside a CUDA torch and a toolkit",
        "cmake/Modules/FindPytorch.cmake",
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
        "set(Pytorch_CUDA ${HAVE_CUDA})",
    ),
    Edit(
        "C++17 for the CUDA kernels",
        "horovod/common/ops/cuda/CMakeLists.txt",
        "set(CMAKE_CUDA_STANDARD 11)",
        "set(CMAKE_CUDA_STANDARD 17)",
    ),
    Edit(
        "kernels for the old C++ ABI only when torch uses it",
        "horovod/common/ops/cuda/CMakeLists.txt",
        "add_library(compatible_horovod_cuda_kernels ",
        "add_library(compatible_horovod_cuda_kernels EXCLUDE_FROM_ALL ",
    ),
    Edit(
        "the driver by the name it has in containers too",
        "horovod/torch/cuda_util.cc",
        'dlopen("libcuda.so",',
        'dlopen("libcuda.so.1",',
    ),
)

# Horovod's background thread negotiates every millisecond, work or none, and so takes time from
# the rank's core. With HVDTRAIN_WAKE_ON_WORK=1 it sleeps until a tensor comes, and then starts at
# once. That needs all ranks to send the same tensors, so Horovod's own join() must not be used.
WAKING_EDITS = (
    Edit(
        "the headers for waiting",
        "horovod/common/tensor_queue.h",
        "#include <mutex>\n",
        "#include <atomic>\n#include <chrono>\n#include <condition_variable>\n#include <mutex>\n",
    ),
    Edit(
        "a way to wait for tensors",
        "horovod/common/tensor_queue.h",
        "protected:\n",
        """  void AwaitWork(std::chrono::nanoseconds pause, const std::atomic_bool& stop) {
    std::unique_lock<std::mutex> lock(mutex_);
    arrival_.wait_for(lock, pause, [this] { return news_; });
    while (tensor_table_.empty() && !stop) {
      arrival_.wait_for(lock, std::chrono::milliseconds(20));
    }
    news_ = false;
  }

protected:
  std::condition_variable arrival_;
  bool news_ = false;
""",
    ),
    Edit(
        "a tensor's arrival ends the wait",
        "horovod/common/tensor_queue.cc",
        "  tensor_table_.emplace(e.tensor_name, std::move(e));\n",
        "  tensor_table_.emplace(e.tensor_name, std::move(e));\n"
        "  news_ = true;\n  arrival_.notify_one();\n",
    ),
    Edit(
        "the same for allreduce and allgather, which queue their tensors as groups",
        "horovod/common/tensor_queue.cc",
        "    message_queue_.push(std::move(messages[i]));\n",
        "    message_queue_.push(std::move(messages[i]));\n"
        "    news_ = true;\n    arrival_.notify_one();\n",
    ),
    Edit(
        "no pause after a cycle that got something done",
        "horovod/common/tensor_queue.cc",
        "    if (response.response_type() == Response::JOIN) {\n",
        "    news_ = true;\n    if (response.response_type() == Response::JOIN) {\n",
    ),
    Edit(
        "no idle cycles, when asked",
        "horovod/common/operations.cc",
        "  if (sleep_duration > std::chrono::steady_clock::duration::zero()) {\n",
        '  static const bool on_work = GetIntEnvOrDefault("HVDTRAIN_WAKE_ON_WORK", 0);\n'
        "  if (on_work) {\n"
        "    state.process_set_table.Get(0).tensor_queue.AwaitWork(\n"
        "        sleep_duration, state.shut_down);\n"
        "  } else if (sleep_duration > std::chrono::steady_clock::duration::zero()) {\n",
    ),
)

# Horovod waits for a GPU's sum in a thread that catches nothing. A device-side assert there aborts
# the process with no report, and NCCL's network errors are only looked for once the wait is over.
GPU_ERROR_EDITS = (
    Edit(
        "no CUDA call outside the handler",
        "horovod/common/ops/gpu_operations.cc",
        "        gpu_context->SetDevice(first_entry.device);\n\n        Event event;\n",
        "        if (enable_async_completion) gpu_context->SetDevice(first_entry.device);\n\n"
        "        Event event;\n",
    ),
    Edit(
        "a GPU's or the network's error fails the sum, and so reaches Python",
        "horovod/common/ops/gpu_operations.cc",
        "          if (elastic) {\n            try {\n",
        "          if (true) {\n            try {\n"
        "              gpu_context->SetDevice(first_entry.device);\n",
    ),
    Edit(
        "no shutdown after it, whose echo on the other ranks could be reported first",
        "horovod/common/ops/gpu_operations.cc",
        "              global_state->shut_down = true;\n",
        "              if (elastic) global_state->shut_down = true;\n",
    ),
    Edit(
        "a failed communicator is not freed while later sums still use it",
        "horovod/common/ops/nccl_operations.cc",
        "  if (nccl_result != ncclSuccess) {\n    ncclCommAbort(nccl_comm);\n",
        "  if (nccl_result != ncclSuccess) {\n    if (elastic) ncclCommAbort(nccl_comm);\n",
    ),
    Edit(
        "the wait for a GPU's sum leaves the core to others",
        "horovod/common/ops/cuda_operations.cc",
        "std::this_thread::yield();",
        "std::this_thread::sleep_for(std::chrono::microseconds(20));",
    ),
)

LAUNCHER_EDITS = (
    Edit(
        "the user's choice of MPI's interfaces is kept",
        "horovod/runner/mpi_run.py",
        "if nics and not impi_or_mpich else ''\n",
        "if nics and not impi_or_mpich else ''\n"
        "    if {'OMPI_MCA_btl_tcp_if_include', 'OMPI_MCA_btl_tcp_if_exclude'} & set(env):\n"
        "        tcp_intf_arg = ''\n",
    ),
    Edit(
        "and of NCCL's",
        "horovod/runner/mpi_run.py",
        "nics=','.join(nics)) if nics else ''",
        "nics=','.join(nics)) if nics and 'NCCL_SOCKET_IFNAME' not in env else ''",
    ),
    Edit(
        "under --gloo too",
        "horovod/runner/gloo_run.py",
        "'NCCL_SOCKET_IFNAME': ','.join(nics),",
        "'NCCL_SOCKET_IFNAME': quote(os.environ.get('NCCL_SOCKET_IFNAME', ','.join(nics))),",
    ),
    Edit(
        "flags that Open MPI 5.0.10 and later accept",
        "horovod/runner/mpi_run.py",
        "['-bind-to none', '-map-by slot']",
        "['--bind-to none', '--map-by slot']",
    ),
    Edit(
        "mpirun takes the shell's place, and so receives signals",
        "horovod/runner/mpi_run.py",
        "['/bin/sh', '-c', mpirun_command]",
        "['/bin/sh', '-c', 'exec ' + mpirun_command]",
    ),
    Edit(
        "mpirun's version without a second Python to watch over it",
        "horovod/runner/mpi_run.py",
        "    res = tiny_shell_exec.execute(command, env)\n",
        "    import subprocess\n"
        "    done = subprocess.run(command, shell=True, env=env, text=True, capture_output=True)\n"
        "    res = done.stdout + done.stderr, done.returncode\n",
    ),
    Edit(
        "no import of torch to find MPI and Gloo, without which this build fails",
        "horovod/runner/launch.py",
        "    # keep logic in sync with is_gloo_used(...)\n",
        "    mpi_built = gloo_built = lambda verbose: True\n",
    ),
    Edit(
        "the environment's mpirun and python, also when it is not activated",
        "horovod/runner/launch.py",
        "def run_commandline():\n",
        "def run_commandline():\n"
        "    scripts = os.path.dirname(sys.executable)\n"
        "    if scripts not in os.get_exec_path():\n"
        "        os.environ['PATH'] = os.pathsep.join([scripts, *os.get_exec_path()])\n",
    ),
    Edit(
        "a cache file that another launch never sees half written",
        "horovod/runner/util/cache.py",
        "        with open(self._cache_file, 'wb') as cf:\n"
        "            cloudpickle.dump(content, cf, protocol=self._pickle_protocol)\n",
        "        draft = self._cache_file + '.' + os.urandom(8).hex()\n"
        "        with open(draft, 'wb') as cf:\n"
        "            cloudpickle.dump(content, cf, protocol=self._pickle_protocol)\n"
        "        os.replace(draft, self._cache_file)\n",
    ),
    Edit(
        "the job's exit status under --gloo too, with no traceback over its report",
        "horovod/runner/gloo_run.py",
        "res.items(), key=lambda item: item[1][1]):\n        exit_code, timestamp = value\n",
        "res.items(), key=lambda item: item[1][1]):\n        exit_code, timestamp = value\n"
        "        if exit_code != 0:\n"
        "            raise SystemExit(max(exit_code, 1))\n",
    ),
    Edit(
        "one quick message for a host that is down, or lacks this Python or this folder",
        "horovod/runner/launch.py",
        "        if not _check_all_hosts_ssh_successful(",
        "        import importlib.util\n"
        "        own_way = args.ssh_identity_file or 'OMPI_MCA_plm_rsh_agent' in os.environ\n"
        "        if not own_way and importlib.util.find_spec('hvdtrain'):\n"
        "            from hvdtrain.cluster.reach import require\n"
        "            require(remote_host_names, args.ssh_port)\n"
        "        elif not _check_all_hosts_ssh_successful(",
    ),
    Edit(
        "no warning of leaked semaphores at the end of a job on several hosts",
        "horovod/runner/mpi_run.py",
        "        os.execve(",
        "        import multiprocessing.util\n"
        "        multiprocessing.util._run_finalizers(0)\n"
        "        os.execve(",
    ),
    Edit(
        "no traceback when an ssh ends just as it is being stopped",
        "horovod/runner/common/util/safe_shell_exec.py",
        "def terminate_executor_shell_and_children(pid):\n",
        "import contextlib\n"
        "def terminate_executor_shell_and_children(pid):\n"
        "    with contextlib.suppress(psutil.NoSuchProcess):\n"
        "        _terminate(pid)\n"
        "def _terminate(pid):\n",
    ),
    Edit(
        "a byte that is not UTF-8 does not end a rank's output under --gloo",
        "horovod/runner/common/util/safe_shell_exec.py",
        "getincrementaldecoder('utf8')()",
        "getincrementaldecoder('utf8')('backslashreplace')",
    ),
    Edit(
        "no distutils, which Python 3.12 lacks",
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
)

EDITS = BUILD_EDITS + WAKING_EDITS + GPU_ERROR_EDITS + LAUNCHER_EDITS


def apply_edits(source: Path, edits: Iterable[Edit] = EDITS) -> None:
    """Edit the unpacked source in place, refusing a file that is not as expected."""
    for edit in edits:
        file = source / edit.path
        text = file.read_text(encoding="utf-8") if file.is_file() else ""
        if (count := text.count(edit.old)) != 1:
            raise JobError(
                f"Cannot edit Horovod's {edit.path} ({edit.purpose}): it has {edit.old!r} "
                f"{count} times, not once. The edits in {__file__} must match the pinned source."
            )
        file.write_text(text.replace(edit.old, edit.new), encoding="utf-8")
