dnl The extension has no C source: Makefile.frag runs Cargo.
dnl This file is not in the repository's root, where configure would overwrite the Makefile.

PHP_ARG_ENABLE([rpool],
  [whether to enable rpool],
  [AS_HELP_STRING([--enable-rpool], [Enable the rpool PostgreSQL connection pool])],
  [yes])

if test "$PHP_RPOOL" != "no"; then
  AC_PATH_PROG([CARGO], [cargo])
  AS_IF([test -z "$CARGO"], [AC_MSG_ERROR([cargo is not on the PATH: install Rust 1.100 or newer])])
  PKG_CHECK_EXISTS([openssl], [], [AC_MSG_ERROR([OpenSSL's headers are missing (Debian: libssl-dev)])])

  PHP_SUBST([CARGO])
  PHP_SUBST([PHP_CONFIG])
  PHP_MODULES="$PHP_MODULES \$(phplibdir)/rpool.so"
  PHP_ADD_MAKEFILE_FRAGMENT([$abs_srcdir/Makefile.frag], [$abs_srcdir], [.])
fi
