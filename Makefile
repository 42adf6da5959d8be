PYTHON ?= python3
PREFIX ?= $(HOME)/.local

.PHONY: test test-all lint demo soak bench real-model install

test test-all: lint
	@$(PYTHON) tests/check.py $@ $(ARGS)

lint:
	@$(PYTHON) tests/check.py lint

demo soak:
	@$(PYTHON) tests/$@.py $(ARGS)

bench:
	@PYTHONPATH=tests $(PYTHON) -m bench $(ARGS)

real-model:
	@PYTHONPATH=tests $(PYTHON) -m real_model $(ARGS)

install:
	mkdir -p "$(DESTDIR)$(PREFIX)/bin" "$(DESTDIR)$(PREFIX)/share/pmd"
	install -m 644 pmd.py "$(DESTDIR)$(PREFIX)/share/pmd/pmd.py"
	PYTHONPATH=. $(PYTHON) -Bc 'import pmd; print(pmd.launcher("../share/pmd/pmd.py"), end="")' >"$(DESTDIR)$(PREFIX)/bin/pmd.new"
	chmod 755 "$(DESTDIR)$(PREFIX)/bin/pmd.new"
	mv -f "$(DESTDIR)$(PREFIX)/bin/pmd.new" "$(DESTDIR)$(PREFIX)/bin/pmd"
