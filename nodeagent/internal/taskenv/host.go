package taskenv

import (
	"cmp"
	"os"
	"os/user"
	"strconv"
	"strings"
	"sync"

	"muster/nodeagent/internal/driver"
)

// DefaultPath is the PATH of a process task that sets none.
const DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// localeFiles are where distributions keep the host's locale.
var localeFiles = []string{"/etc/locale.conf", "/etc/default/locale"}

var (
	hostLanguage = sync.OnceValue(func() string { return readLanguage(localeFiles) })
	agentAccount = sync.OnceValue(func() *user.User { return findAccount(strconv.Itoa(os.Geteuid())) })
)

// setLogin gives a task what a login would. All of it comes from the host's files, and none
// from the agent's environment, so a task is the same however its agent was started.
func (e *Env) setLogin(p Params) {
	name, _, _ := strings.Cut(p.Task.User, ":")
	if p.Filesystem == driver.ImageFilesystem {
		// An image has its own PATH and users, and the engine sets HOME from those.
		if name != "" && !isNumber(name) {
			e.setUser(name)
		}
		return
	}

	e.builtin["PATH"] = DefaultPath
	if language := hostLanguage(); language != "" {
		e.builtin["LANG"] = language
	} else {
		e.aliases["LANG"] = ""
	}

	name = cmp.Or(name, p.DefaultUser)
	account := agentAccount()
	if name != "" {
		account = findAccount(name)
	}
	e.setUser(account.Username)
	e.builtin["HOME"] = cmp.Or(account.HomeDir, e.builtin["NOMAD_TASK_DIR"])
}

func (e *Env) setUser(name string) {
	e.builtin["USER"] = name
	e.builtin["LOGNAME"] = name
}

// findAccount looks a user up by name or number. One that the host does not list goes by that text, and has no home.
func findAccount(name string) *user.User {
	lookup := user.Lookup
	if isNumber(name) {
		lookup = user.LookupId
	}
	account, err := lookup(name)
	// For an agent whose own user is not listed, package os/user makes up an entry from $USER and $HOME.
	if err != nil || madeUp(account) {
		return &user.User{Username: name}
	}
	return account
}

// madeUp reports whether an account is the agent's own, and is not in the host's list.
func madeUp(account *user.User) bool {
	if account.Uid != strconv.Itoa(os.Getuid()) {
		return false
	}
	list, _ := os.ReadFile("/etc/passwd")
	return !strings.Contains("\n"+string(list), "\n"+account.Username+":")
}

func isNumber(text string) bool { return strings.Trim(text, "0123456789") == "" }

// readLanguage returns the LANG of the first of the files that sets one, or "".
func readLanguage(files []string) string {
	for _, file := range files {
		content, _ := os.ReadFile(file) // Many hosts have only one of them, or none.
		for line := range strings.Lines(string(content)) {
			if value, ok := strings.CutPrefix(strings.TrimSpace(line), "LANG="); ok {
				return strings.ToValidUTF8(strings.Trim(value, `"'`), "?")
			}
		}
	}
	return ""
}
