"""Takes a GPU image's CUDA toolkit off the LD_LIBRARY_PATH that its profile and `.bashrc` set.

There it comes before a wheel's own CUDA libraries, and the mixture crashes. EFA's plugin and the
driver's compatibility libraries, which may lie in the toolkit too, are in no wheel and so stay.
"""

DROP_CUDA_TOOLKIT = (
    "_gf_rest=${LD_LIBRARY_PATH-}: _gf_kept=; "
    'while [ -n "$_gf_rest" ]; do '
    "_gf_folder=${_gf_rest%%:*}; _gf_rest=${_gf_rest#*:}; "
    "case $_gf_folder in /usr/local/cuda*/efa* | /usr/local/cuda*/compat*) ;; "
    '"" | /usr/local/cuda*) continue ;; esac; '
    "_gf_kept=${_gf_kept:+$_gf_kept:}$_gf_folder; done; "
    'if [ -n "$_gf_kept" ]; then LD_LIBRARY_PATH=$_gf_kept; else unset LD_LIBRARY_PATH; fi; '
    "unset _gf_rest _gf_kept _gf_folder"
)
"""One line for any POSIX shell, to follow its start-up files. It starts no process."""
