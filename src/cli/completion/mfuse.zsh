#compdef mfuse
# Completion of mfuse for zsh. To load it, after compinit: source <(mfuse completion zsh)

_mfuse() {
  local -a answer offers
  answer=("${(@f)$(${~words[1]} __complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
  case $answer[1] in
    files) compset -P '--[^=]#='; _files ;;
    programs) _command_names -e ;;
    *)
      offers=("${(@)answer[2,-1]/$'\t'/:}")
      _describe mfuse offers
      ;;
  esac
}

# As a file on the fpath, this is the body of _mfuse.
if [[ $funcstack[1] == _mfuse ]]; then _mfuse "$@"; else compdef _mfuse mfuse; fi
