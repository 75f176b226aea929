package importer

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"muster/internal/job/schedule"
)

var (
	assignment = regexp.MustCompile(`^("[^"=]+"|'[^'=]+'|[^\s="'#*@][^\s=]*)[ \t]*=(.*)$`)
	entryLine  = regexp.MustCompile(`^-?(@\S+|[\d*~]\S*(?:[ \t]+\S+){4})(?:[ \t]+(.*))?$`)
	account    = regexp.MustCompile(`^\w[\w.@-]*(:\w[\w.-]*)?$`)
	userName   = regexp.MustCompile(`^[a-z_][a-z0-9_.:-]*$`)
)

// A crontab is the state of reading one: settings apply to the lines below them.
type crontab struct {
	result
	system   bool
	env      map[string]string
	comments []string // directly above the current line

	cronZone, envZone, defaultZone string // from CRON_TZ, TZ and the options
}

// Crontab makes a job of each entry of a crontab in the format of Vixie cron
// and its descendants. It fails only if the text has no entry.
func Crontab(text string, o Options) ([]File, []Problem, error) {
	zone, err := zoneName(o.Zone)
	if err != nil {
		return nil, nil, err
	}
	lines := strings.Split(text, "\n")
	for i := range lines {
		lines[i] = strings.TrimLeft(lines[i], " \t")
	}
	c := &crontab{system: o.System || hasUserColumn(lines), env: map[string]string{}, defaultZone: zone}

	var entries, firstUnread int
	for i, line := range lines {
		if comment, ok := strings.CutPrefix(line, "#"); ok {
			c.comments = append(c.comments, strings.TrimPrefix(comment, " "))
			continue
		}
		if m := assignment.FindStringSubmatch(line); m != nil {
			c.set(i+1, unquote(m[1]), unquote(strings.Trim(m[2], " \t")))
		} else if m := entryLine.FindStringSubmatch(line); m != nil {
			entries++
			if j, err := c.entry(i+1, m[1], m[2]); err != nil {
				c.leaveOut(i+1, err)
			} else if err := c.add(i+1, j); err != nil {
				return nil, nil, err
			}
		} else if line != "" {
			firstUnread = cmp.Or(firstUnread, i+1)
			c.problem(i+1, "%.40q is left out: it is neither NAME=value nor five time fields and a command", line)
		}
		c.comments = nil
	}
	if entries == 0 {
		return nil, nil, fmt.Errorf("line %d: no crontab entry is here or below; one looks like: 0 3 * * * /usr/bin/backup", max(firstUnread, 1))
	}
	return c.finish()
}

// hasUserColumn reports whether every command could start with a user, and one
// starts with a name that is hardly anything else.
func hasUserColumn(lines []string) bool {
	evident := false
	for _, line := range lines {
		if m := entryLine.FindStringSubmatch(line); m != nil && m[2] != "" {
			user, command := cutWord(m[2])
			if !userName.MatchString(user) {
				return false
			}
			evident = evident || command != "" && slices.Contains([]string{"root", "nobody", "www-data"}, user)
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
	if n := len(text); n >= 2 && text[0] == text[n-1] && (text[0] == '"' || text[0] == '\'') {
		return text[1 : n-1]
	}
	return text
}

func (c *crontab) set(line int, name, value string) {
	var err error
	switch name {
	case "MAILTO", "MAILFROM":
		if value != "" {
			c.problem(line, "%s is left out: Muster sends no mail, and keeps output as logs; a notify block reports results to a webhook", name)
		}
		return
	case "RANDOM_DELAY":
		c.problem(line, "RANDOM_DELAY is left out; set jitter in the periodic block of the jobs below")
		return
	case "CRON_TZ":
		c.cronZone, err = zoneName(value)
	case "TZ":
		c.envZone, err = zoneName(strings.TrimPrefix(value, ":"))
		c.env[name] = value
	default:
		c.env[name] = value
	}
	if err != nil {
		c.problem(line, "the schedules below are in %s instead: %v", cmp.Or(c.zone(), "UTC"), err)
	}
}

func (c *crontab) zone() string { return cmp.Or(c.cronZone, c.envZone, c.defaultZone) }

func (c *crontab) entry(line int, when, text string) (*job, error) {
	user := "root"
	if c.system {
		user, text = cutWord(text)
		if !account.MatchString(user) {
			return nil, fmt.Errorf("%.40q is not a user's name", user)
		}
	}
	cmd := parseCommand(text)
	if strings.TrimSpace(cmd.script) == "" {
		if c.system {
			return nil, fmt.Errorf("no command follows the user %.40q", user)
		}
		return nil, errors.New("no command follows the schedule")
	}
	cron, onlyOn, err := c.schedule(line, when, text)
	if err != nil {
		return nil, err
	}

	j := &job{
		name: c.claim(nameFor(cmd.script)), comments: c.comments, env: c.env,
		periodic: &periodic{cron: cron, zone: c.zone()},
		argv:     cmd.argv(cmp.Or(c.env["SHELL"], "/bin/sh"), onlyOn, cmp.Or(c.zone(), "UTC")),
	}
	if home := c.env["HOME"]; path.IsAbs(home) {
		j.workDir = home
	} else if usesHome.MatchString(cmd.script) {
		c.problem(line, "%s seems to need its user's home directory, but a task has no HOME and starts in a directory of its own; set env.HOME and work_dir", j.name)
	}
	if user != "root" {
		j.user = user
	}
	if c.cronZone == "" && c.envZone != "" {
		j.comments = append(j.comments, "time_zone comes from TZ. Most crons go by the machine's zone instead; check it.")
	}
	if cmd.input != "" {
		j.comments = append(j.comments, "The last argument is standard input: in the crontab it followed a %.")
	}
	if onlyOn != nil {
		j.comments = append(j.comments, fmt.Sprintf("For %q cron wants both day fields to match, so the command checks the weekday.", when))
	}
	return j, nil
}

// schedule translates the time fields of an entry. See vixieDays for onlyOn.
func (c *crontab) schedule(line int, when, seed string) (cron string, onlyOn []time.Weekday, err error) {
	if strings.EqualFold(when, "@reboot") {
		return "", nil, errors.New(`@reboot has no equivalent; to keep a program running, write a job of type "service" or "system"`)
	}
	if strings.HasPrefix(when, "@") {
		if _, err := schedule.Check(when); err != nil {
			return "", nil, fmt.Errorf("%.40q is not a schedule of cron; use five fields, @yearly, @monthly, @weekly, @daily or @hourly", when)
		}
		return when, nil, nil
	}

	const day, weekday = dayField - minuteField, weekdayField - minuteField
	typed := strings.FieldsFunc(when, func(r rune) bool { return r == ' ' || r == '\t' })
	fields := c.translateFields(line, typed, minuteField, seed)
	if _, err := schedule.Check(strings.Join(fields, " ")); err != nil {
		return "", nil, err
	}
	if typed[day][0] == '*' || typed[weekday][0] == '*' {
		if fields[day], fields[weekday], onlyOn, err = vixieDays(fields[day], fields[weekday]); err != nil {
			return "", nil, err
		}
	}
	cron = strings.Join(fields, " ")
	_, err = schedule.Check(cron) // without its weekdays it may never be due
	return cron, onlyOn, err
}
