"""The flow's code on its way from the user's process to a worker.

Code travels as source, never as a pickle, so that a site's operator can read what will run and
approve it by its hash. A step on a node should see what it would see in the user's process.

What travels, in a `Bundle`:

- The module that defines the flow, or what a notebook's kernel has run to define it.
- The user's *own* modules that those import, or that a class in the state comes from. A module is
  the user's own if it is not installed.
- *Outside values*: the globals and class attributes that steps may read, and to which the code
  that travels would give another value than they have now. They are written as Python expressions.
- The files and further modules that the user names in `files=` and `modules=`.
- The names of the installed packages that all this needs.

What is left out:

- Installed packages, which a node has or installs, and all other files.
- The *driver*: the part of a script that reads the command line, loads the participants' data and
  starts the run. On a node it would fail or start a second run, and it may hold secrets. Its lines
  are blanked rather than removed, so tracebacks keep the user's line numbers.

In the user's process the way in is `collect`, for a federation and for Ray. It works in this order:

    1. uses       follows the live steps to the functions, classes and globals that they may use
    2. sources    reads the flow's module, and every own module that it leads to
         modules, imports                  tell own modules from installed; find what is imported
         kernel, selection                 make one module from a kernel's history
         notebook, magics, requirements    or from a saved notebook's marked cells
         driver, toplevel, syntax          leave the driver out, and say what the rest binds
         effects, gaps, generators         keep seeding and random draws as they were for the user
    3. values     compares each global in use with what the kept source would make of it
         constants, plain                  evaluate a literal again; write a value as source
         assignments                       find what is set from another module
    4. files      reads the files that the user names, and `unsent` points out those that are not

`site_code` then hashes the part of a bundle that sites can see, for a resume to compare.

In a worker, `load` makes the bundle importable and sets the outside values, `working_files` puts
the files where steps work, and `loading` refuses an import that would start a run.

A bundle's hash names it in stored approvals and in the audit trail. A change here that gives the
same script another bundle therefore makes every site approve that script again.
"""
