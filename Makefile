# Each target installs what it needs. `make help` lists them.
export PROFILE ?= dev
PREFIX ?= /usr/local
PYTHONS ?= 3.10 3.11 3.12 3.13 3.14 3.14t 3.15
VENV := build/venv/.installed
PYTHON := PYTHONPATH=tests build/venv/bin/python
PYTEST := build/venv/bin/pytest

.NOTPARALLEL:
.PHONY: help demo dist wheels install bench bench-wide bench-catalog bench-mediawiki bench-docs
.PHONY: test test-extended test-dist test-rust test-long test-moves test-pg18 lint
.PHONY: dev dev-php dev-php85 dev-python dev-cli dev-bench packages run-packages build-packages
.PHONY: python-packages test-pythons venv test-properties test-php84 dev-php84 soak fuzz clean

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 17

demo dist wheels test-dist install bench bench-wide bench-catalog bench-mediawiki: PROFILE = release

demo: run-packages dev ## show rpool at work on a temporary PostgreSQL
	@$(PYTHON) demo/main.py

dist: python-packages dev-php dev-cli ## leave rpool.so, the command, the .deb, a wheel and the source packages in dist/
	ci/wheels.sh dist python3
	ci/dist.sh

wheels: python-packages ## leave a wheel for each supported CPython (PYTHONS picks some) in dist/
	ci/wheels.sh dist $(PYTHONS)

install: dev-php dev-cli ## install and enable the PHP extension, and install the command
	ci/install.sh build/php/rpool.so build/rpool "$(DESTDIR)" "$(PREFIX)"

bench: packages dev dev-bench ## time rpool beside its peers (CASES picks some)
	$(PYTHON) -m bench $(CASES)

bench-wide: packages dev dev-bench ## the same on many more kinds of work
	$(PYTHON) -m bench --wide

bench-catalog: packages dev-python ## time the catalog analysis on 3,000 and 30,000 tables
	$(PYTHON) -m bench.catalog

bench-mediawiki: packages dev ## time a MediaWiki page view on rpool and on ext/pgsql
	$(PYTHON) -m bench.mediawiki_page

bench-docs: venv ## write the latest figures to docs/performance.md
	$(PYTHON) -m bench --publish

test: lint test-rust dev dev-bench ## run the linters and the suites, as CI does
	ci/test.sh

test-extended: packages dev dev-bench ## run the suites, and their slower variants
	ci/test.sh --extended

test-rust: venv
	cargo test --quiet --workspace --exclude rpool-php --exclude rpool-python

test-properties: build-packages ## run the core's property tests with a random seed and more cases
	@seed=$${RPOOL_PROPTEST_SEED:-$$(od -An -N8 -tu8 /dev/urandom | tr -d ' ')} && \
	echo "RPOOL_PROPTEST_SEED=$$seed" && \
	RPOOL_PROPTEST_SEED=$$seed cargo test -p rpool-core

test-long: packages dev ## run the ten-minute soak and the other long tests
	$(PYTEST) --long --timeout=0 tests

test-dist: packages venv dist ## install what `make dist` leaves, and from source in each documented way
	@ci/packages.sh dist
	$(PYTEST) --artifacts dist tests/install

test-moves: packages dev ## run the upstream suites while each session moves at every permitted point
	$(PYTEST) -q --via=moves tests/conformance/test_sqlalchemy.py tests/conformance/test_django.py \
	    tests/conformance/php/test_php_suite.py tests/conformance/php/test_differential.py

test-pg18: packages dev dev-bench ## run the suites on PostgreSQL 18
	prefix=$$(ci/conda.sh pg18) && RPOOL_PG_BIN=$$prefix/bin ci/test.sh

test-pythons: packages dev ## run the Python suites on each supported CPython, and Django's own on the newest
	set -e; for version in $(PYTHONS); do ci/test-python.sh $$version tests/python tests/adapters; done
	ci/test-python.sh 3.15 tests/conformance/test_django.py

test-php84: packages dev-php84 dev-cli venv ## run the PHP suites on a thread-safe PHP 8.4, built from source
	prefix=$$(ci/php84-zts.sh) && source=$$(ci/php-source.sh 8.4 trixie) && \
	RPOOL_PHP=$$prefix/bin/php:$(CURDIR)/build/php84/rpool.so RPOOL_PHP_SOURCE=$$source \
	$(PYTEST) -q tests/php tests/conformance/php -k 8.4

soak: packages dev ## run the ten-minute soak, without and with a keeper
	$(PYTEST) --long --timeout=0 -s tests/core/test_soak.py

fuzz: build-packages ## run each fuzz target for a minute
	fuzz/run.sh

lint: packages venv ## run the linters
	ci/lint.sh

dev: dev-php dev-python dev-cli ## build everything into build/ (PROFILE=dev or release)

dev-php dev-php84 dev-php85 dev-cli dev-bench: build-packages
	ci/build.sh $(@:dev-%=%)

dev-python: venv
	ci/build.sh python

packages: ## install the system packages that the tests need
	@ci/packages.sh build php python run test

run-packages:
	@ci/packages.sh build php python run

python-packages:
	@ci/packages.sh build python

build-packages:
	@ci/packages.sh build

venv: $(VENV)

$(VENV): ci/requirements.txt ci/requirements-python.txt | python-packages
	ci/venv.sh build/venv python3 --requirement ci/requirements.txt
	@touch $@

clean: ## remove what was built
	rm -rf build dist target python/rpool/*.so
