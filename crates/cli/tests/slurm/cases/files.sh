# shellcheck shell=bash disable=SC2016,SC2035,SC2153,SC2154
# Where output goes. An @ marks what follows as a job's id.
# Company: any

BOTH='echo out; echo err >&2'

case_default() {
  submit J --wrap "$BOTH"
  ended "$J"
  files *
}

case_default_of_an_array() {
  submit J -a 0,2 --wrap 'echo $SLURM_ARRAY_TASK_ID'
  ended "$J"
  files *
}

case_apart() {
  submit J -o o -e e --wrap "$BOTH"
  submit K -e only-e --wrap "$BOTH"
  submit L -o same -e same --wrap "$BOTH"
  submit M -o /dev/null -e rest --wrap "$BOTH"
  ended "$J" "$K" "$L" "$M"
  files *
}

case_patterns() {
  submit J -J name -o '%x-@%j-@%J-@%A-%a-%t-%n-%3t-%%-%s' -e 'by-%u' --wrap "$BOTH"
  ended "$J"
  files name*
  cat "by-$USER"
}

case_padded() {
  submit J -o %8j --wrap 'echo padded'
  ended "$J"
  cat "$(printf %08d "$J")"
}

case_patterns_of_an_array() {
  submit J -a 9-10 -o '@%A_%3a' -e 'e%j' --wrap 'echo $SLURM_ARRAY_TASK_ID; ls "e$SLURM_JOB_ID" | wc -l'
  ended "$J"
  files @*
}

case_open_modes() {
  echo old | tee default append truncate >/dev/null
  submit J -o default --wrap 'echo new'
  submit K -o append --open-mode=append --wrap 'echo new'
  submit L -o truncate --open-mode=truncate --wrap 'echo new'
  ended "$J" "$K" "$L"
  files *
}

case_folder_made_after_submitting() {
  submit J -H -o 'logs/%j/out' --wrap 'echo found'
  mkdir -p "logs/$J"
  scontrol release "$J"
  ended "$J"
  cat "logs/$J/out"
}

case_step_patterns() {
  batch -N2 --ntasks-per-node=2 -J name <<'END'
for pattern in 'job@%j' 'step@%J' 's%s' 't%t' 'n%n' 'x%x' 'p%2t%%'; do
  srun -o "$pattern" printenv SLURM_PROCID
done
END
  rm job.sh
  files *
}

case_step_errors() {
  export BOTH
  batch -N2 <<'END'
srun -o both sh -c "$BOTH"
srun -o o%t -e e%t sh -c "$BOTH"
srun -e only-e sh -c "$BOTH"
srun -l -o labelled sh -c "$BOTH"
srun -o none echo lost
END
  rm job.sh
  files *
}

case_step_open_modes() {
  batch <<<'srun -o a echo 1; srun -o a echo 2; srun -o a --open-mode=append echo 3'
  batch --open-mode=append <<<'srun -o b echo 1; srun -o b echo 2'
  files a b
}

case_in_order() {
  batch -N2 <<<'echo before; srun echo during; echo after; srun seq 20000 | sort -u | wc -l'
}
