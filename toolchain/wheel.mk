# Builds the sdist and the wheel. The Makefile includes this.

# What the wheel is built from: this folder, or an unpacked sdist.
FROM ?= .
# With `no`, the build is several times as quick, and the engine slow.
OPTIMIZE ?= yes
NATIVE_TESTS ?= ON
# With `yes`, conda-forge's GCC builds for glibc 2.28. With `no`, the system's builds for its own.
PORTABLE ?= $(if $(and $(filter default,$(origin CXX)),$(shell command -v micromamba)),yes,no)

# It holds only what the build declares, as pip's own would, but its paths last, so ccache hits.
BUILDER := $(abspath $(VENV))/builder
BUILDER_PIP := $(BIN)/python -m pip --python $(BUILDER)/bin/python
SOURCES := CMakeLists.txt pyproject.toml README.md benchmarks/kernels.cpp \
	$(shell find native src tests/native toolchain -name __pycache__ -prune -o -type f -print)

ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
# Clones share their entries, and a miss costs no run of the preprocessor.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export CCACHE_DEPEND := 1
export CCACHE_COMPILERCHECK := %compiler% --version
endif

CMAKE_OPTIONS := -DPLAIT_NATIVE_TESTS=$(NATIVE_TESTS)
ifeq ($(OPTIMIZE),no)
CMAKE_OPTIONS += -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DPLAIT_LINK_TIME_OPTIMIZATION=OFF \
	-DPLAIT_WIDE_KERNELS=OFF
endif

GCC := build/gcc-$(ARCH)
GCC_VERSION := $(if $(filter x86_64,$(ARCH)),12,14)
CONDA_PLATFORM := linux-$(patsubst x86_64,64,$(ARCH))
REPAIR = $(BUILDER)/bin/auditwheel repair --wheel-dir $(BUILD)/wheel $(BUILD)/unrepaired/*.whl

ifeq ($(PORTABLE),yes)
COMPILER := $(GCC)/installed.stamp
CMAKE_OPTIONS += -DCMAKE_TOOLCHAIN_FILE=$(abspath toolchain/manylinux.cmake)
BUILD_VARIABLES := PLAIT_GCC=$(abspath $(GCC)) PLAIT_ARCH=$(ARCH)
else
# A system may be newer than any that auditwheel knows.
REPAIR += || { echo "This wheel is for this machine alone."; cp $(BUILD)/unrepaired/*.whl $(BUILD)/wheel; }
endif

# The target's Python has this one's version, and the same headers, as both are 64-bit Linux.
ifneq ($(ARCH),$(HOST_ARCH))
ifneq ($(PORTABLE),yes)
$(error Building for $(ARCH) needs micromamba, and no CXX)
endif
BUILD_VARIABLES += _PYTHON_HOST_PLATFORM=linux-$(ARCH) \
	SETUPTOOLS_EXT_SUFFIX=.$(ABI)-$(ARCH)-linux-gnu.so
endif

.PHONY: compiler sdist wheel always

compiler: $(COMPILER)

wheel: $(VENV)/wheel.stamp
	@mkdir -p dist && cp --verbose $(BUILD)/wheel/*.whl dist

sdist: $(VENV)/builder.stamp
	rm -rf build/sdist
	$(BUILDER)/bin/python -m build --sdist --no-isolation --skip-dependency-check \
		--outdir build/sdist > build/sdist.log
	@mkdir -p dist && cp --verbose build/sdist/*.tar.gz dist

# Its specs would write this folder into the module, as a place to look for libraries.
$(GCC)/installed.stamp:
	micromamba create --quiet --yes --always-copy --prefix $(abspath $(GCC)) --override-channels \
		--channel conda-forge gxx_impl_$(CONDA_PLATFORM)=$(GCC_VERSION) sysroot_$(CONDA_PLATFORM)=2.28 \
		|| { echo "With PORTABLE=no, make uses the system's compiler."; false; }
	rm -f $(GCC)/lib/gcc/*/*/specs
	@touch $@

$(VENV)/builder.stamp: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv --without-pip $(BUILDER)
	@$(BIN)/python -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' > $@.new
	$(BUILDER_PIP) install --quiet --no-compile --requirement $@.new \
		'auditwheel>=6.4' build cmake ninja patchelf
	@mv $@.new $@

# CMake would keep the compiler and the options of its first run.
$(VENV)/options.stamp: always | $(VENV)/pyvenv.cfg
	@echo '$(CXX) $(CMAKE_OPTIONS)' | cmp --silent - $@ || \
		{ rm -rf $(BUILD)/release; echo '$(CXX) $(CMAKE_OPTIONS)' > $@; }

$(VENV)/wheel.stamp: $(SOURCES) $(COMPILER) $(VENV)/builder.stamp $(VENV)/options.stamp
	rm -rf $(BUILD)/wheel $(BUILD)/unrepaired && mkdir $(BUILD)/wheel
	PATH="$(BUILDER)/bin:$$PATH" MAKEFLAGS= SKBUILD_BUILD_DIR=$(abspath $(BUILD)/release) \
		CMAKE_ARGS="$(CMAKE_OPTIONS) $$CMAKE_ARGS" $(BUILD_VARIABLES) $(BUILDER_PIP) wheel --quiet \
		--no-deps --no-cache-dir --no-build-isolation --wheel-dir $(BUILD)/unrepaired $(FROM)
	PATH="$(BUILDER)/bin:$$PATH" $(REPAIR)
	@touch $@
