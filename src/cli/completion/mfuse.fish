# Completion of mfuse for fish. To load it: mfuse completion fish | source

function __mfuse_answer
    set -l words (commandline --current-process --tokenize --cut-at-cursor)
    set -l current (commandline --current-token --cut-at-cursor)
    set -l program (string replace --regex '^~/' "$HOME/" -- $words[1])
    $program __complete $words[2..-1] "$current" 2>/dev/null
end

function __mfuse_wants
    contains -- $argv[1] (__mfuse_answer)[1]
end

complete --command mfuse --no-files --arguments '(__mfuse_answer | tail -n +2)'
complete --command mfuse --condition '__mfuse_wants files' --force-files
complete --command mfuse --condition '__mfuse_wants programs' --arguments '(__fish_complete_command)'
