// Package crontab imports a crontab, in the format of Vixie cron and its descendants.
package crontab

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"muster/internal/job/importer"
	"muster/pb"
)

var (
	// assignmentLine captures a variable's name and its value.
	assignmentLine = regexp.MustCompile(`^("[^"=]+"|'[^'=]+'|[^\s="'#*@][^\s=]*)[ \t]*=(.*)$`)
	// entryLine captures an entry's schedule and the rest of its line.
	entryLine = regexp.MustCompile(`^-?(@\S+|[\d*~]\S*(?:[ \t]+\S+){4})(?:[ \t]+(.*))?$`)
	// validUser matches all that the user column may hold, and typicalUser what it mostly does.
	validUser   = regexp.MustCompile(`^\w[\w.@-]*(:\w[\w.-]*)?$`)
	typicalUser = regexp.MustCompile(`^[a-z_][a-z0-9_.:-]*$`)
)

// defaultEnv is what cron gives a command besides HOME and LOGNAME, which every task has.
var defaultEnv = map[string]string{"SHELL": "/bin/sh", "PATH": "/usr/bin:/bin"}

// reader is the state of reading one crontab, in which a setting applies to the lines below it.
type reader struct {
	importer.Result
	hasUserColumn bool
	owner         string // of a crontab with no user column; empty if unknown
	env           map[string]string
	// comments are those directly above the current line.
	comments []string
	// The time zone comes from CRON_TZ, or else from TZ, or else from the options.
	cronZone, envZone, defaultZone string
}

// Import makes a job of each entry of a crontab. It fails if the text has no entry.
func Import(text string, o importer.Options) ([]importer.File, []importer.Problem, error) {
	zone, err := importer.ZoneName(o.Zone)
	if err != nil {
		return nil, nil, err
	}
	lines := strings.Split(text, "\n")
	for i := range lines {
		lines[i] = strings.TrimLeft(lines[i], " \t")
	}
	if o.User != "" && !validUser.MatchString(o.User) {
		return nil, nil, fmt.Errorf("%.40q is not a user's name", o.User)
	}
	r := &reader{hasUserColumn: o.System, owner: o.User, env: maps.Clone(defaultEnv), defaultZone: zone}
	if o.User == "" && seemsToHaveUserColumn(lines) {
		r.hasUserColumn = true
	}

	var entries, firstUnknown int
	for i, text := range lines {
		line := i + 1
		if comment, ok := strings.CutPrefix(text, "#"); ok {
			r.comments = append(r.comments, strings.TrimPrefix(comment, " "))
			continue
		}

		assignment, entry := assignmentLine.FindStringSubmatch(text), entryLine.FindStringSubmatch(text)
		switch {
		case assignment != nil:
			r.assign(line, unquote(assignment[1]), unquote(strings.Trim(assignment[2], " \t")))
		case entry != nil:
			entries++
			if err := r.addEntry(line, entry[1], entry[2]); err != nil {
				return nil, nil, err
			}
		case text != "":
			firstUnknown = cmp.Or(firstUnknown, line)
			r.Problemf(line, "%.40q is left out: it is neither NAME=value nor five time fields and a command", text)
		}
		r.comments = nil
	}

	if entries == 0 {
		return nil, nil, fmt.Errorf("line %d: no crontab entry is here or below; one looks like: 0 3 * * * /usr/bin/backup",
			max(firstUnknown, 1))
	}
	return r.Files, r.SortedProblems(), nil
}

// KindOf returns what the place of a file says about it: that it is one of the system's, or which user's it is.
func KindOf(file string) (system bool, owner string) {
	switch dir, name := path.Split(path.Clean(file)); dir {
	case "/etc/":
		return name == "crontab", ""
	case "/etc/cron.d/":
		return true, ""
	case "/var/spool/cron/", "/var/spool/cron/crontabs/", "/var/spool/cron/tabs/", "/etc/crontabs/":
		return false, name
	}
	return false, ""
}

// seemsToHaveUserColumn reports whether every command could start with a user, and
// one starts with a name that is hardly anything else.
func seemsToHaveUserColumn(lines []string) bool {
	evident := false
	for _, line := range lines {
		m := entryLine.FindStringSubmatch(line)
		if m == nil || m[2] == "" {
			continue
		}
		user, command := cutWord(m[2])
		if !typicalUser.MatchString(user) {
			return false
		}
		if command != "" && slices.Contains([]string{"root", "nobody", "www-data"}, user) {
			evident = true
		}
	}
	return evident
}

func cutWord(text string) (word, rest string) {
	if i := strings.IndexAny(text, " \t"); i >= 0 {
		return text[:i], strings.TrimLeft(text[i:], " \t")
	}
	return text, ""
}

func unquote(text string) string {
	if len(text) < 2 {
		return text
	}
	first, last := text[0], text[len(text)-1]
	isQuote := first == '"' || first == '\''
	if isQuote && first == last {
		return text[1 : len(text)-1]
	}
	return text
}

// assign handles a line of the form NAME=value.
func (r *reader) assign(line int, name, value string) {
	var zoneErr error
	switch name {
	case "LOGNAME":
		r.Problemf(line, "LOGNAME is left out: cron does not let a crontab change it")
		return
	case "HOME":
		if !path.IsAbs(value) {
			r.Problemf(line, "HOME is not an absolute path, so the jobs below start in a directory of their own; set work_dir")
		}
	case "MAILTO", "MAILFROM":
		if value != "" {
			r.Problemf(line, "%s is only a variable here: Muster sends no mail, and keeps output as logs; "+
				"a notify block reports results to a webhook", name)
		}
	case "RANDOM_DELAY":
		r.Problemf(line, "RANDOM_DELAY delays nothing here; set jitter in the periodic block of the jobs below")
	case "CRON_TZ":
		r.cronZone, zoneErr = importer.ZoneName(value)
	case "TZ":
		r.envZone, zoneErr = importer.ZoneName(strings.TrimPrefix(value, ":"))
	}
	r.env[name] = value

	if zoneErr != nil {
		r.Problemf(line, "the schedules below are in %s instead: %v", cmp.Or(r.zone(), "UTC"), zoneErr)
	}
}

func (r *reader) zone() string { return cmp.Or(r.cronZone, r.envZone, r.defaultZone) }

// addEntry adds the job of an entry, or notes why there is none. An error ends the import.
func (r *reader) addEntry(line int, when, rest string) error {
	j, err := r.jobOf(line, when, rest)
	if err != nil {
		r.LeaveOut(line, err)
		return nil
	}
	if j.User == "" && len(r.Files) == 0 {
		r.Problemf(line, "the crontab does not say whose it is, so its jobs run as the agent's user, and in that user's home; "+
			"name the owner with --user")
	}
	return r.Add(line, j)
}

// jobOf returns the job of an entry, given its schedule and the rest of its line.
func (r *reader) jobOf(line int, when, rest string) (*importer.Job, error) {
	user := r.owner
	if r.hasUserColumn {
		user, rest = cutWord(rest)
		if !validUser.MatchString(user) {
			return nil, fmt.Errorf("%.40q is not a user's name", user)
		}
	}
	cmd := parseCommand(rest)
	if strings.TrimSpace(cmd.script) == "" {
		if r.hasUserColumn {
			return nil, fmt.Errorf("no command follows the user %.40q", user)
		}
		return nil, errors.New("no command follows the schedule")
	}
	cron, weekdays, err := r.translateSchedule(line, when, rest)
	if err != nil {
		return nil, err
	}

	j := &importer.Job{
		Name:     r.ReserveName(guessName(cmd.script)),
		Comments: r.comments,
		Env:      r.env,
		User:     user,
		Periodic: &pb.Periodic{Crons: []string{cron}, TimeZone: r.zone()},
		Argv:     cmd.argv(cmp.Or(r.env["SHELL"], "/bin/sh"), weekdays, cmp.Or(r.zone(), "UTC")),
	}
	home, isSet := r.env["HOME"]
	j.InHome = !isSet
	if path.IsAbs(home) {
		j.WorkDir = home
	}

	if r.cronZone == "" && r.envZone != "" {
		j.Comments = append(j.Comments, "time_zone comes from TZ. Most crons go by the machine's zone instead; check it.")
	}
	if cmd.stdin != "" {
		j.Comments = append(j.Comments, "The last argument is standard input: in the crontab it followed a %.")
	}
	if weekdays != nil {
		comment := fmt.Sprintf("For %q cron wants both day fields to match, so the command checks the weekday.", when)
		j.Comments = append(j.Comments, comment)
	}
	return j, nil
}
