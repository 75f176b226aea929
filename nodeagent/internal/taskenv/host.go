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

// defaultPath is the PATH of a process task if neither it nor the agent has one.
const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

var agentAccount = sync.OnceValue(func() *user.User { return findAccount(strconv.Itoa(os.Geteuid())) })

// setLogin gives a task what a login would. PATH, LANG and TZ are the agent's, which is how an
// operator sets them for a whole node. Nothing else of the agent's environment reaches a task.
func (e *Env) setLogin(p Params) {
	name, _, _ := strings.Cut(p.Task.User, ":")
	if p.Filesystem == driver.ImageFilesystem {
		// An image has its own PATH and users, and the engine sets HOME from those.
		if name != "" && !isNumber(name) {
			e.setUser(name)
		}
		return
	}

	e.builtin["PATH"] = cmp.Or(os.Getenv("PATH"), defaultPath)
	for _, variable := range []string{"LANG", "TZ"} {
		if value, set := os.LookupEnv(variable); set {
			e.builtin[variable] = value
		} else {
			e.unset = append(e.unset, variable)
		}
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
