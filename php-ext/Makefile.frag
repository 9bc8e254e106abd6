PROFILE ?= release
CARGO_TARGET_DIR ?= $(top_builddir)/target
RPOOL_SOURCES := $(shell find $(srcdir)/src $(srcdir)/../core/src -type f) $(srcdir)/../Cargo.lock

# With real prerequisites, `sudo make install` after `make` does not run Cargo as root.
$(phplibdir)/rpool.so: $(RPOOL_SOURCES) Makefile
	PHP=$(PHP_EXECUTABLE) PHP_CONFIG=$(PHP_CONFIG) $(CARGO) build --locked --profile $(PROFILE) \
		--manifest-path $(srcdir)/Cargo.toml --target-dir $(CARGO_TARGET_DIR)
	install -D $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)/librpool_php.so $@
