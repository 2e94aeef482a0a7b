# An assistant for weather, flights and dates, whose plain requests are answered with a call and no model. Try:
#   reach route --policy policies/assistant.yaml "明天北京天气怎么样？"
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com
    plugins: {router: true}

tools:                                # all run inside the agent
  get_weather:
    effect: read
    description: The weather in a city on a day.
    parameters:
      type: object
      required: [city, day]
      properties:
        city: {type: string}
        day: &day_schema {type: string, description: "today, tomorrow, day after tomorrow or YYYY-MM-DD"}
    plugins:
      router:
        rules:
          # Words such as "hot", "snow", "like" and 热 have other meanings, so they count only within a phrase.
          - keywords: [weather, forecast, temperature, the temp, current temp, humidity, how many degrees,
                       it rain, going to rain, gonna rain, supposed to rain, likely to rain, any rain, be rain,
                       it snow, going to snow, gonna snow, supposed to snow, likely to snow, any snow, be snow,
                       chance of rain, chances of rain, chance of snow, chances of snow, raining, rainy,
                       snowing, sunny, windy, cloudy, foggy, humid, how hot, how cold, how warm, how chilly,
                       it hot, it cold, it warm, it chilly, it freezing, be hot, be cold, be warm, be chilly,
                       it like outside, weather like, forecast like, temperature like,
                       do I need an umbrella, will I need an umbrella,
                       bring an umbrella, take an umbrella, pack an umbrella,
                       do I need a jacket, do I need a coat, will I need a jacket, will I need a coat,
                       天气, 气温, 温度, 湿度, 多少度, 几度, 下雨, 下雪, 有雨, 有雪, 降雨, 降温, 刮风, 晴天, 阴天,
                       冷吗, 热吗, 冷么, 热么, 冷不, 热不, 冷不冷, 热不热, 多冷, 多热, 风大吗, 风大不大,
                       下不下雨, 下不下雪, 下雨不, 下雪不, 有雨不, 有雨没, 下雨没, 下雪没, 带伞, 带雨伞]
            ignore: [in, at, for, over in, will, be, going to, gonna, should, does, expected, expect, supposed to,
                     likely to, look, looking, look like, looks like, looking like, be like,
                     doing, outside, out, report, update, conditions, to bring, to take, "'s",
                     预报, 情况, 状况, 概率, 最高, 最低, 会不会, 是不是, 会, 在, 市, 那边, 这边, 外面, 出门, 了吗,
                     要, 要不要, 需要, 需不需要, 用不用, 好吗, 好不好, 高吗, 大概]
            arguments:
              city:
                patterns: ['{values}', 'in {values}(?: (?:today|tomorrow))? like']
                values: &cities       # each value, and other phrases for it; no name that is also a common word
                  {Beijing: [北京], Shanghai: [上海], Guangzhou: [广州], Shenzhen: [深圳], Chengdu: [成都],
                   Hangzhou: [杭州], Hong Kong: [HK, 香港], Tokyo: [东京], Singapore: [新加坡], Sydney: [悉尼],
                   London: [伦敦], Paris: [巴黎], Berlin: [柏林], New York: [NYC, New York City, 纽约],
                   San Francisco: [SF, 旧金山], Los Angeles: [LA, 洛杉矶], Tianjin: [天津], Chongqing: [重庆],
                   Wuhan: [武汉], Nanjing: [南京], Xi'an: [Xian, 西安], Suzhou: [苏州], Changsha: [长沙],
                   Zhengzhou: [郑州], Qingdao: [青岛], Jinan: [济南], Xiamen: [厦门], Fuzhou: [福州], Hefei: [合肥],
                   Ningbo: [宁波], Nanchang: [南昌], Kunming: [昆明], Guiyang: [贵阳], Nanning: [南宁],
                   Guilin: [桂林], Haikou: [海口], Sanya: [三亚], Zhuhai: [珠海], Dalian: [大连], Shenyang: [沈阳],
                   Changchun: [长春], Harbin: [哈尔滨], Shijiazhuang: [石家庄], Taiyuan: [太原], Lanzhou: [兰州],
                   Urumqi: [乌鲁木齐], Lhasa: [拉萨], Macau: [Macao, 澳门], Taipei: [台北], Osaka: [大阪],
                   Kyoto: [京都], Seoul: [首尔], Bangkok: [曼谷], Hanoi: [河内], Kuala Lumpur: [吉隆坡],
                   Jakarta: [雅加达], Manila: [马尼拉], Delhi: [New Delhi, 新德里], Mumbai: [孟买],
                   Bangalore: [Bengaluru, 班加罗尔], Dubai: [迪拜], Doha: [多哈], Istanbul: [伊斯坦布尔], Cairo: [开罗],
                   Nairobi: [内罗毕], Lagos: [拉各斯], Cape Town: [开普敦], Johannesburg: [约翰内斯堡],
                   Melbourne: [墨尔本], Brisbane: [布里斯班], Auckland: [], Madrid: [马德里], Barcelona: [巴塞罗那],
                   Lisbon: [里斯本], Rome: [罗马], Milan: [米兰], Athens: [雅典], Amsterdam: [阿姆斯特丹],
                   Brussels: [布鲁塞尔], Frankfurt: [法兰克福], Munich: [慕尼黑], Zurich: [苏黎世], Geneva: [日内瓦],
                   Vienna: [维也纳], Prague: [布拉格], Warsaw: [华沙], Budapest: [布达佩斯], Copenhagen: [哥本哈根],
                   Stockholm: [斯德哥尔摩], Oslo: [奥斯陆], Helsinki: [赫尔辛基], Moscow: [莫斯科], Dublin: [都柏林],
                   Edinburgh: [爱丁堡], Manchester: [曼彻斯特], Chicago: [芝加哥], Boston: [波士顿], Seattle: [西雅图],
                   Miami: [迈阿密], Atlanta: [亚特兰大], Dallas: [达拉斯], Houston: [休斯顿], Denver: [丹佛],
                   Philadelphia: [费城], San Diego: [], Las Vegas: [Vegas, 拉斯维加斯], Honolulu: [檀香山],
                   Toronto: [多伦多], Vancouver: [温哥华], Montreal: [蒙特利尔], Mexico City: [墨西哥城],
                   Buenos Aires: [布宜诺斯艾利斯], Sao Paulo: [São Paulo]}
              day:
                patterns: &day_patterns ["{values}", '(?:on )?(\d{4}-\d\d-\d\d)']
                values:               # a part of a day has that day's weather
                  today: [now, right now, current, currently, at the moment, todays, later today, tonight,
                          this morning, this afternoon, this evening,
                          今天, 今日, 今儿, 今儿个, 现在, 目前, 当前, 这会儿, 今晚, 今天上午, 今天下午, 今天晚上]
                  tomorrow: [tomorrows, tmrw, tmr, tomorrow morning, tomorrow afternoon, tomorrow evening, tomorrow night,
                             明天, 明日, 明儿, 明儿个, 明早, 明晚, 明天早上, 明天上午, 明天下午, 明天晚上]
                  day after tomorrow: [后天]
                default: today        # only in a conversation's first request

  search_flights:
    effect: read
    description: Flights from one city to another on a day.
    parameters:
      type: object
      required: [origin, destination, day]
      properties: {origin: {type: string}, destination: {type: string}, day: *day_schema}
    plugins:
      router:
        rules:
          - keywords: [flight, flights, plane tickets, air tickets, airfare, airfares, to fly, can I fly, what flies,
                       airlines fly, 航班, 机票, 飞机, 飞机票, 班机, 飞]
            ignore: [for, search, list, pull up, look for, looking for, "I'm looking for", I am looking for, all,
                     available, which, leaving, leave, departing, depart, go, going, run, operating, options,
                     my options, schedule, one way, one-way, do you have, "'s",
                     搜索, 搜搜, 搜, 找找, 找, 从, 出发, 哪些, 哪几班, 哪几趟, 都有, 所有, 信息, 列出, 时刻表, 单程]
            arguments:
              origin:
                patterns: ["(?:from|out of) {values}", "{values}(?= to |到|飞|去|至|出发|-| ?→| ->)"]
                values: *cities
              destination:
                patterns: ["to {values}", "(?:到|飞往|飞到|飞|前往|去|至|-|→ ?|-> ?){values}"]
                values: *cities
              day:
                patterns: *day_patterns
                values: &days
                  today: [now, right now, current, currently, todays, 今天, 今日, 今儿, 今儿个, 现在, 当前]
                  tomorrow: [tomorrows, tmrw, tmr, 明天, 明日, 明儿, 明儿个]
                  day after tomorrow: [后天]

  get_date:
    effect: read
    description: The date and the day of the week.
    parameters: {type: object, required: [day], properties: {day: *day_schema}}
    plugins:
      router:
        rules:
          - keywords: [the date, "'s date", todays date, tomorrows date, current date, date today, date tomorrow,
                       what date, which date, what day, which day, day of the week, day of week, day of the month,
                       what weekday, which weekday, the weekday,
                       几号, 多少号, 几月几号, 几月几日, 几月几, 日期, 星期几, 周几, 礼拜几]
            ignore: [of the week, of week, of the month, will, be, does, fall on, falls on, land on, again, for, "'s",
                     来着, 了]
            arguments:
              day: {patterns: *day_patterns, values: *days, default: today}

  book_flight:                        # a write is always the model's to ask for
    effect: write
    description: Book a seat on a flight.
    parameters: {type: object, required: [flight], properties: {flight: {type: string}}}
