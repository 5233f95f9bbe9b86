/* Every command, in the order of `fp8scope --help`. main.c includes this file once for each meaning
 * of COMMAND and HEADING. */

HEADING("Look at a run")

HEADING("Find the fault")

HEADING("Share")

HEADING("Configs, tensors and programs")
COMMAND(check)
COMMAND(features)
COMMAND(scan)
COMMAND(quantize)
COMMAND(replay)
