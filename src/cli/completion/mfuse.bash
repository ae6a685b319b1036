# Completion of mfuse for bash. To load it: source <(mfuse completion bash)

_mfuse() {
  local current=$2 kind word
  COMPREPLY=()
  {
    read -r kind
    while IFS=$'\t' read -r word _; do COMPREPLY+=("$word"); done
  } < <("${1/#\~\//$HOME/}" __complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$current" 2>/dev/null)
  case $kind in
    files) compopt -o default ;;
    programs) compopt -o default; mapfile -t COMPREPLY < <(compgen -c -- "$current") ;;
  esac
}

complete -F _mfuse mfuse
